// Keeps the state of the controls in the browser's history, so that Back and Reload bring back the view that was left.
// The controls have autocomplete="off": the browser's own way restores a control and not what it shows.
const memory = { ...history.state };

function remember(key, state) {
  memory[key] = state;
  history.replaceState(memory, "");
}

// A link within the page starts a new entry of the history, which has no state yet.
addEventListener("hashchange", () => history.replaceState(memory, ""));
