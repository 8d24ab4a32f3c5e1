// Lets the reader filter and sort each table.
const collator = new Intl.Collator("en", { numeric: true });

for (const sheet of document.querySelectorAll(".sheet")) {
  const headers = [...sheet.querySelectorAll("th")];
  const body = sheet.querySelector("tbody");
  const rows = [...body.rows];
  const input = sheet.querySelector("input");
  const columns = headers.map((header, i) => ({
    name: header.textContent,
    title: plain(header.textContent),
    texts: rows.map((row) => plain(row.cells[i].textContent)),
    isNumeric: header.classList.contains("n"),
    isAside: "aside" in header.dataset,
  }));
  const state = { query: "", sorts: [], ...memory[sheet.id] };

  const count = () => {
    const shown = rows.filter((row) => !row.hidden).length;
    const word = state.query.trim();
    const aside = !shown && columns.find(({ isAside, texts }) => isAside && texts.some((text) => text.includes(plain(word))));
    const advice = aside ? `. To search the column "${aside.name}", type ${aside.name}~"${word}"` : "";
    return `${shown.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows${advice}`;
  };

  const filter = () => {
    const { tests, unknown } = parsedFilter(state.query, columns);
    rows.forEach((row, i) => (row.hidden = !tests.every((test) => test(i))));
    const names = columns.map(({ name }) => name).join(", ");
    input.setAttribute("aria-invalid", Boolean(unknown));
    sheet.querySelector("output").value = unknown ? `Unknown column "${unknown}". The columns are: ${names}.` : count();
  };

  // `sorts` are pairs of a column and a sign, the latest click first. The earlier ones break its ties.
  const sort = () => {
    const comparisons = state.sorts.filter(([column]) => column < columns.length).map(([column, sign]) => {
      const { texts, isNumeric } = columns[column];
      const compare = isNumeric ? (a, b) => leadingNumber(a) - leadingNumber(b) : collator.compare;
      // Cells without a value, such as empty ones, go last in both directions.
      const lacks = texts.map((text) => (isNumeric ? Number.isNaN(leadingNumber(text)) : !text));
      return (a, b) => lacks[a] - lacks[b] || sign * compare(texts[a], texts[b]) || 0;
    });
    const order = [...rows.keys()].sort((a, b) => comparisons.reduce((found, compare) => found || compare(a, b), 0));
    body.append(...order.map((i) => rows[i]));
    const [column, sign] = state.sorts[0];
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[column]?.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  };

  input.addEventListener("input", () => {
    state.query = input.value;
    filter();
    layOutTables();
    remember(sheet.id, state);
  });
  headers.forEach((header, column) => {
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      state.sorts = [[column, sign], ...state.sorts.filter(([other]) => other !== column)];
      sort();
      remember(sheet.id, state);
    });
  });

  input.value = state.query;
  filter();
  if (state.sorts.length) sort();
}
