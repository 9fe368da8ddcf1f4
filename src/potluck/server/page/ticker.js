// A worker's clock. A hidden tab's own timers slow to one a minute, and would miss the end of a run.

setInterval(() => postMessage(null), 1000);
