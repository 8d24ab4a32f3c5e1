{
  const view = document.querySelector("#sensitivity");
  const responses = JSON.parse(view.dataset.responses);
  const selects = [...view.querySelectorAll("select")];
  const chart = view.querySelector("svg");
  const [left, right, top, bottom] = [64, 430, 12, 210];
  const shown = (value) => String(Number(value.toPrecision(3)));

  const add = (name, attributes, text = "") => {
    const element = document.createElementNS(chart.namespaceURI, name);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    element.textContent = text;
    chart.append(element);
  };

  // Each menu offers what the ones before it leave, and keeps its choice where it can.
  const chosen = () =>
    selects.reduce((remaining, select) => {
      const values = [...new Set(remaining.map((response) => response[select.name]))];
      const value = values.includes(select.value) ? select.value : values[0];
      select.replaceChildren(...values.map((own) => new Option(own, own, false, own === value)));
      return remaining.filter((response) => response[select.name] === value);
    }, responses)[0];

  const draw = () => {
    const { metric, betas, changes, lows, highs } = chosen();
    const [low, high] = [Math.min(0, ...lows), Math.max(0, ...highs)];
    const x = (i) => left + ((i + 0.5) * (right - left)) / betas.length;
    const y = (value) => bottom - ((value - low) / (high - low || 1)) * (bottom - top);
    chart.replaceChildren();
    for (const value of new Set([0, low, high].filter((value) => !value || Math.abs(y(value) - y(0)) > 12))) {
      add("line", { x1: left, x2: right, y1: y(value), y2: y(value), stroke: value ? "#d5d8dd" : "#6b7280" });
      add("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, shown(value));
    }
    add("polyline", { points: changes.map((change, i) => `${x(i)},${y(change)}`).join(" "), fill: "none", stroke: "#114c8c" });
    betas.forEach((beta, i) => {
      add("line", { x1: x(i), x2: x(i), y1: y(lows[i]), y2: y(highs[i]), stroke: "#114c8c", "stroke-width": 2 });
      add("circle", { cx: x(i), cy: y(changes[i]), r: 4, fill: "#114c8c" });
      add("text", { x: x(i), y: bottom + 20, "text-anchor": "middle" }, beta);
    });
    add("text", { x: (left + right) / 2, y: bottom + 38, "text-anchor": "middle" }, "beta, evenly spaced");
    const points = betas.map((beta, i) => `${shown(changes[i])} (${shown(lows[i])} to ${shown(highs[i])}) at ${beta}`);
    view.querySelector("figcaption").textContent = `Change in ${metric}, with its 95% interval: ${points.join("; ")}.`;
  };
  view.addEventListener("change", draw);
  draw();
}
