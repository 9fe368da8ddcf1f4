"""The DiLoCo worker: a volunteer, which takes inner steps on its own replica and sends the host the difference."""
