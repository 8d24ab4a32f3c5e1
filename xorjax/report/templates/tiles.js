// Shows a tile's reason under the grid when it is clicked, tapped or reached by keyboard.
// A grid is one stop for Tab, and the arrow keys move within it.
for (const grid of document.querySelectorAll(".grid")) {
  const tiles = [...grid.tBodies[0].rows].map((row) => [...row.querySelectorAll("td")]);
  const used = tiles.flat().filter((tile) => tile.title);
  const reason = Object.assign(document.createElement("p"), { className: "reason idle" });
  reason.textContent = "Click or tap a tile for its cell and its reason, or press Tab and the arrow keys.";
  reason.setAttribute("role", "status");
  const figure = grid.closest("figure");
  figure.querySelector(".key").before(reason);

  let current = used[0];
  for (const tile of used) tile.tabIndex = tile === current ? 0 : -1;

  grid.addEventListener("focusin", ({ target }) => {
    current.tabIndex = -1;
    current.removeAttribute("aria-current");
    current = target;
    current.tabIndex = 0;
    current.setAttribute("aria-current", "true");
    reason.textContent = current.title;
    reason.classList.remove("idle");
  });
  // The reason stays at the foot of the window, where it may cover its own tile.
  const uncover = () => {
    const lacking = current.getBoundingClientRect().bottom + 4 + reason.offsetHeight - innerHeight;
    scrollBy(0, Math.max(0, lacking));
  };
  // A press that begins on a tile may end on its reason, so the click is the figure's.
  figure.addEventListener("click", ({ target }) => {
    // Safari on a phone gives no focus to a cell that is tapped.
    if (used.includes(target)) target.focus();
    if (document.activeElement === current) uncover();
  });
  grid.addEventListener("keyup", uncover);
  grid.addEventListener("keydown", (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    let row = tiles.findIndex((line) => line.includes(current));
    let column = tiles[row].indexOf(current);
    let next;
    do next = tiles[(row += step[0])]?.[(column += step[1])];
    while (next && !next.title);
    next?.focus();
    next?.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}
