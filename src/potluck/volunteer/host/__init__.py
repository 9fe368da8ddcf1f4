"""The DiLoCo host: it deals out batches, filters the volunteers' updates and takes the outer step."""
