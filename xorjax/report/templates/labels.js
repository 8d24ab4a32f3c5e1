// Keeps the labels of a table's rows in view while it scrolls sideways. Labels that would fill the screen fold into one name.
const MOST_LABEL_SHARE = 0.45;
const SELF_EXPLAINING = ["case", "task", "cell", "variant", "metric", "effect of"];

const labelsOf = (row) => [...row.querySelectorAll(".label")];
const widthOf = (element) => element.getBoundingClientRect().width;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
// The last row of the head has a cell for each label, and no filter hides it.
const titleRow = (table) => table.tHead.lastElementChild;

// Names a row as in "scoring dot, d_k 2, bias". Switches that are off go unsaid.
function rowName(titles, labels) {
  const parts = labels.map(({ textContent: text }, i) => {
    if (["false", "\u25cb", "n/a"].includes(text)) return "";
    if (["true", "\u25cf"].includes(text)) return titles[i];
    const space = text.length < 3 ? "\u00a0" : " ";
    return SELF_EXPLAINING.includes(titles[i]) ? text : titles[i] + space + text;
  });
  return parts.filter(Boolean).join(", ") || "all off";
}

function addNames(table) {
  const titles = labelsOf(titleRow(table)).map((label) => label.textContent);
  const heading = titles.length > 2 ? "cell" : titles.join(", ");
  for (const row of table.rows) {
    const labels = labelsOf(row);
    if (labels.length === 1) {
      labels[0].classList.add("name");
      continue;
    }
    const name = Object.assign(document.createElement(labels[0].tagName), { className: "name" });
    name.textContent = row === titleRow(table) ? heading : rowName(titles, labels);
    row.prepend(name);
  }
}

function fold(table, isFolded) {
  if (isFolded && !table.querySelector(".name")) addNames(table);
  table.classList.toggle("crowded", isFolded);
  for (const cell of table.querySelectorAll("[colspan]")) cell.colSpan = isFolded ? 1 : labelsOf(titleRow(table)).length;
}

function pinLabels(table, box) {
  const room = box.parentElement.clientWidth;
  fold(table, false);
  const widths = labelsOf(titleRow(table)).map(widthOf);
  const isCrowded = widthOf(table) > room && sum(widths) > Math.max(MOST_LABEL_SHARE * room, room - 400);
  const taken = isCrowded ? Math.min(MOST_LABEL_SHARE * room - 8, sum(widths)) : sum(widths);
  fold(table, isCrowded);
  widths.forEach((_, i) => table.style.setProperty(`--left-${i}`, `${sum(widths.slice(0, i))}px`));
  box.style.setProperty("--label-room", `${taken}px`);
  // A long text, such as a proof, wraps to what the labels and a scroll bar leave.
  box.style.setProperty("--free-room", `${room - taken - 20}px`);
  box.style.scrollPadding = `${table.tHead.offsetHeight}px 0 0 ${taken}px`;
}

// Phones and macOS hide scroll bars, so a box that is cut off says so.
const boxes = [...document.querySelectorAll(".scroll")].map((box) => {
  const hint = Object.assign(document.createElement("p"), { className: "hint", textContent: "Scroll sideways for more \u2192" });
  box.after(hint);
  for (const row of box.querySelectorAll("tr")) labelsOf(row).forEach((label, i) => (label.style.left = `var(--left-${i})`));
  return { box, hint, table: box.querySelector("table") };
});

function layOutTables() {
  for (const { box, hint, table } of boxes.filter(({ box }) => box.offsetParent)) {
    const { scrollLeft, scrollTop } = box;
    if (table) pinLabels(table, box);
    box.scrollTo(scrollLeft, scrollTop);
    hint.hidden = box.scrollWidth <= box.clientWidth + 1;
  }
}

// A phone's address bar changes the height at every scroll, which needs no new layout.
let laidOutWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== laidOutWidth) layOutTables();
  laidOutWidth = innerWidth;
});
addEventListener("load", layOutTables);
document.addEventListener("toggle", layOutTables, true);
layOutTables();
