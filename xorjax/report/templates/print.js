// Paper cannot scroll. For printing, each table is cut into parts that fit the page, and each part repeats the labels.
const PAPER_WIDTH = 696; // A4 within its margins, in CSS pixels. US Letter is wider.

const valuesOf = (row) => [...row.querySelectorAll(":scope > :not(.label, .name)")];

// Gives the first column of each part, where no part is wider than `room`.
function partStarts(widths, room) {
  const starts = [0];
  widths.forEach((_, i) => {
    if (i > starts.at(-1) && sum(widths.slice(starts.at(-1), i + 1)) > room) starts.push(i);
  });
  return starts;
}

// The same number of parts, as even as they can be.
function evenPartStarts(widths, room) {
  const count = partStarts(widths, room).length;
  let least = sum(widths) / count;
  while (least < room && partStarts(widths, least + 1).length > count) least += 1;
  return partStarts(widths, Math.min(least + 1, room));
}

function printedCopy(box) {
  const copy = Object.assign(document.createElement("div"), { className: "printed" });
  const whole = copy.appendChild(box.querySelector("table").cloneNode(true));
  box.after(copy);
  for (const row of whole.querySelectorAll("tr[hidden]")) row.remove();
  for (const button of whole.querySelectorAll("button")) button.replaceWith(button.textContent);
  // Labels that leave the values too little room first get their titles turned upright, and then fold into one name.
  const isCrowded = () => sum(labelsOf(titleRow(whole)).map(widthOf)) > MOST_LABEL_SHARE * PAPER_WIDTH;
  fold(whole, false);
  whole.classList.toggle("upright", isCrowded());
  if (isCrowded()) {
    whole.classList.remove("upright");
    fold(whole, true);
  }
  const widths = valuesOf([...whole.rows].at(-1)).map(widthOf);
  const starts = evenPartStarts(widths, PAPER_WIDTH - (widthOf(whole) - sum(widths)));
  const parts = starts.map((start, i) => {
    const part = whole.cloneNode(true);
    for (const row of part.rows) {
      const values = valuesOf(row);
      for (const cell of [...values.slice(0, start), ...values.slice(starts[i + 1] ?? Infinity)]) cell.remove();
    }
    return part;
  });
  copy.replaceChildren(...parts);
  return copy;
}

let undoPrinting = null;

function startPrinting() {
  if (undoPrinting) return;
  const closed = [...document.querySelectorAll("details:not([open])")];
  for (const details of closed) details.open = true;
  const copies = [...document.querySelectorAll(".scroll:has(table)")].map(printedCopy);
  undoPrinting = () => {
    for (const copy of copies) copy.remove();
    for (const details of closed) details.open = false;
  };
}

function stopPrinting() {
  undoPrinting?.();
  undoPrinting = null;
}

addEventListener("beforeprint", startPrinting);
addEventListener("afterprint", stopPrinting);
// A preview may apply the styles for paper without those events.
matchMedia("print").addEventListener("change", ({ matches }) => (matches ? startPrinting() : stopPrinting()));
