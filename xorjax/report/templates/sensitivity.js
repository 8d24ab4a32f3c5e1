// Draws one curve of sensitivity, which the reader chooses with three menus.
for (const view of document.querySelectorAll("#sensitivity")) {
  const responses = JSON.parse(view.dataset.responses);
  const selects = [...view.querySelectorAll("select")];
  const chart = view.querySelector("svg");
  const [left, right, top, bottom] = [70, 345, 12, 196];
  const shown = (value) => String(Number(value.toPrecision(3)));

  const add = (name, attributes, text = "") => {
    const element = document.createElementNS(chart.namespaceURI, name);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    element.textContent = text;
    chart.append(element);
  };

  // Each menu offers what the ones before it leave, and takes the wanted choice where it can.
  const chosen = (wanted) =>
    selects.reduce((remaining, select, i) => {
      const values = [...new Set(remaining.map((response) => response[select.name]))];
      const value = values.includes(wanted[i]) ? wanted[i] : values[0];
      select.replaceChildren(...values.map((name) => new Option(name, name, false, name === value)));
      return remaining.filter((response) => response[select.name] === value);
    }, responses)[0];

  const draw = (wanted) => {
    const { metric, betas, changes, lows, highs } = chosen(wanted);
    const hasInterval = betas.map((_, i) => lows[i] < highs[i]);
    const [low, high] = [Math.min(0, ...lows), Math.max(0, ...highs)];
    const x = (i) => left + ((i + 0.5) * (right - left)) / betas.length;
    const y = (value) => bottom - ((value - low) / (high - low || 1)) * (bottom - top);
    chart.replaceChildren();
    for (const value of new Set([0, low, high].filter((value) => !value || Math.abs(y(value) - y(0)) > 12))) {
      add("line", { x1: left, x2: right, y1: y(value), y2: y(value), class: value ? "rule" : "zero" });
      add("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, shown(value));
    }
    add("polyline", { points: changes.map((change, i) => `${x(i)},${y(change)}`).join(" "), class: "curve" });
    betas.forEach((beta, i) => {
      if (hasInterval[i]) add("line", { x1: x(i), x2: x(i), y1: y(lows[i]), y2: y(highs[i]), class: "curve" });
      add("circle", { cx: x(i), cy: y(changes[i]), r: 3.5 });
      add("text", { x: x(i), y: bottom + 20, "text-anchor": "middle" }, beta);
    });
    add("text", { x: (left + right) / 2, y: bottom + 38, "text-anchor": "middle" }, "beta, evenly spaced");
    const interval = (i) => (hasInterval[i] ? ` (${shown(lows[i])} to ${shown(highs[i])})` : "");
    const points = betas.map((beta, i) => `${shown(changes[i])}${interval(i)} at ${beta}`);
    const kind = hasInterval.some(Boolean) ? ", with its 95% interval" : "";
    view.querySelector("figcaption").textContent = `Change in ${metric}${kind}: ${points.join("; ")}.`;
  };

  const choices = () => selects.map((select) => select.value);
  view.addEventListener("change", () => {
    draw(choices());
    remember("sensitivity menus", choices());
  });
  draw(memory["sensitivity menus"] ?? []);
}
