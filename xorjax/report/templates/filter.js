// Reads what is typed into a table's filter. A column is { title, texts, isNumeric, isAside }, in the form of `plain`.
const plain = (text) => text.toLowerCase().replace(/[\s_]/g, " ");
const withoutSeparators = (text) => text.replace(/(?<=\d),(?=\d{3})/g, "");

// The number that a text starts with. A bound such as "<0.001" comes just before that number.
function leadingNumber(text) {
  const value = parseFloat(withoutSeparators(text.replace(/^(<|by step |about )/, "")));
  return text.startsWith("<") ? value * 0.999 : value;
}

// Takes a value from the start of the query: one in quotes, or the longest of the known ones, or else one word.
function takeValue(query, known = []) {
  const quoted = query.match(/^["“]([^"”]*)["”]?/);
  if (quoted) return [plain(quoted[1]), query.slice(quoted[0].length)];
  const start = plain(query);
  const fitting = known.filter((text) => text && start.startsWith(text) && /^,?(\s|$)/.test(query.slice(text.length)));
  const length = Math.max(0, ...fitting.map((text) => text.length)) || query.match(/^\S*?(?=,?(\s|$))/)[0].length;
  return [start.slice(0, length), query.slice(length)];
}

// Reads "column=value" or "column~part". Gives a test of a row's number, and the rest of the query.
function columnTerm(query, columns) {
  const start = plain(query);
  const column = columns.find(({ title }) => start.startsWith(title) && /^\s*[=~]/.test(query.slice(title.length)));
  if (!column) return null;
  const [, sign, after] = query.slice(column.title.length).match(/^\s*(=|~)=?\s*(.*)/);
  const [value, rest] = takeValue(after, sign === "=" ? column.texts : []);
  const number = Number(withoutSeparators(value));
  const isSameNumber = (text) => (column.isNumeric ? leadingNumber(text) : Number(text || NaN)) === number;
  if (sign === "~" || !after) return [(row) => column.texts[row].includes(value), rest];
  return [(row) => column.texts[row] === value || isSameNumber(column.texts[row]), rest];
}

// Reads "factor=level" in a table that has no such column, but names its rows as in "d_k = 2, bias = true".
function factorTerm(query, columns) {
  const [, factor, after] = query.match(/^([^\s=~"]+)\s*=\s*(.*)/) ?? [];
  if (!factor) return null;
  const prefix = `${plain(factor)} = `;
  const levels = columns[0].texts.map((_, row) => {
    const parts = columns.flatMap(({ texts }) => texts[row].split(", "));
    return parts.find((part) => part.startsWith(prefix))?.slice(prefix.length);
  });
  if (!levels.some(Boolean)) return null;
  const [value, rest] = takeValue(after, levels);
  return [(row) => !after || levels[row] === value || Number(levels[row]) === Number(value), rest];
}

// Reads a word. The name of a true-or-false column keeps the rows in which it is true. Asides are not searched.
function wordTerm(query, columns) {
  const [word, rest] = takeValue(query);
  const named = columns.find(({ title, texts }) => title === word && texts.includes("true"));
  if (named) return [(row) => named.texts[row] === "true", rest];
  const searched = columns.filter(({ isAside }) => !isAside);
  const wanted = withoutSeparators(word);
  return [(row) => searched.some(({ texts }) => withoutSeparators(texts[row]).includes(wanted)), rest];
}

// Gives the tests that a row must pass, and the name of any column that the query asks for and the table lacks.
function parsedFilter(query, columns) {
  const tests = [];
  const trimmed = (text) => text.replace(/^[\s,]+/, "");
  for (let rest = trimmed(query); rest; rest = trimmed(rest)) {
    const term = columnTerm(rest, columns) ?? factorTerm(rest, columns);
    const unknown = !term && rest.match(/^([^\s=~"]+)\s*[=~]/)?.[1];
    if (unknown) return { tests: [() => false], unknown };
    const [test, after] = term ?? wordTerm(rest, columns);
    tests.push(test);
    rest = after;
  }
  return { tests };
}
