const collator = new Intl.Collator("en", { numeric: true });

// The number that a text starts with. A bound such as "<0.001" comes just before that number.
function leadingNumber(text) {
  const value = parseFloat(text.replace(/^</, "").replaceAll(",", ""));
  return text.startsWith("<") ? value * 0.999 : value;
}

for (const sheet of document.querySelectorAll(".sheet")) {
  const headers = [...sheet.querySelectorAll("th")];
  const titles = headers.map((header) => header.textContent.toLowerCase().replaceAll(" ", "_"));
  const body = sheet.querySelector("tbody");
  const rows = [...body.rows].map((row) => ({ row, texts: [...row.cells].map((cell) => cell.textContent.toLowerCase()) }));
  const input = sheet.querySelector("input");

  // Each word must occur somewhere in the row. A word such as bias=true must be that column's whole text.
  const filter = () => {
    const tests = input.value.toLowerCase().split(/\s+/).map((word) => {
      const column = titles.findIndex((title) => word.startsWith(`${title}=`));
      if (column < 0) return (texts) => texts.some((text) => text.includes(word));
      const wanted = word.slice(titles[column].length + 1);
      return (texts) => [texts[column], texts[column].replaceAll(" ", "_")].includes(wanted);
    });
    for (const { row, texts } of rows) row.hidden = !tests.every((test) => test(texts));
    sheet.querySelector("output").value = `${rows.filter(({ row }) => !row.hidden).length} of ${rows.length} rows`;
  };
  input.addEventListener("input", filter);
  filter();

  headers.forEach((header, column) => {
    const compare = header.classList.contains("n") ? (a, b) => leadingNumber(a) - leadingNumber(b) : collator.compare;
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of headers) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      // Empty cells go last in both directions.
      rows.sort(({ texts: a }, { texts: b }) => !a[column] - !b[column] || sign * compare(a[column], b[column]) || 0);
      body.append(...rows.map(({ row }) => row));
    });
  });
}

// Phones and macOS hide scroll bars, so a box that is cut off says so.
for (const box of document.querySelectorAll(".scroll")) {
  const hint = Object.assign(document.createElement("p"), { className: "hint", textContent: "Scroll sideways for more \u2192" });
  box.after(hint);
  new ResizeObserver(() => (hint.hidden = box.scrollWidth <= box.clientWidth + 1)).observe(box);
}
