// A cell sorts by its data-key, or else by its text. Empty cells go last in both directions.
const keyOf = (cell) => cell.dataset.key ?? cell.textContent.trim();
const numberOf = (key) => ({ NaN: -Infinity, exact: Infinity })[key] ?? parseFloat(key);
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const compare = header.matches(".text") ? collator.compare : (a, b) => numberOf(a) - numberOf(b) || 0;
  const rows = [...body.rows].map((row) => [keyOf(row.cells[header.cellIndex]), row]);
  rows.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  body.append(...rows.map(([, row]) => row));
}

for (const header of document.querySelectorAll(".sortable th")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortBy(header));
}

for (const input of document.querySelectorAll("input[data-filters]")) {
  input.hidden = false;
  input.addEventListener("input", () => {
    const wanted = input.value.toLowerCase();
    for (const row of document.getElementById(input.dataset.filters).tBodies[0].rows) {
      row.hidden = !row.cells[1].textContent.toLowerCase().includes(wanted);
    }
  });
}
