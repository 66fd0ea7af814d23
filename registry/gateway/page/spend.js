const PERIODS = ["today", "last-7-days", "last-week", "this-month", "last-month"];
const TABLES = { team: "team", model: "model", tier: "tier", caller: "key", user: "user" };
const DAY_MS = 86_400_000;

const dayName = (iso) => new Date(iso).toLocaleDateString("en-GB", { dateStyle: "medium", timeZone: "UTC" });
const saveButton = (by) => having({ type: "button", "data-by": by, "aria-label": `Save as CSV, by ${TABLES[by] ?? by}` }, el("button", "CSV"));
const known = (figure, format) => (figure === null ? "–" : format(figure));
const signed = (amount) => (amount < 0 ? "−" : "") + usd(Math.abs(amount));
const priced = (row) => usd(row.cost) + (row.unpriced ? " +?" : "");

function periodLinks() {
  const chosen = place().has("from") ? null : place().get("period") ?? "this-month";
  return PERIODS.map((period) => having(
    { href: linkWith({ period, from: null, to: null, day: null }), "aria-current": period === chosen },
    el("a", sentence(period.replaceAll("-", " ")))));
}

function costByDay({ from, to, by_day, timezone }) {
  const rows = new Map(by_day.map((row) => [row.name, row]));
  const length = (new Date(to) - new Date(from)) / DAY_MS + 1;
  const days = Array.from({ length }, (_, n) => new Date(Date.parse(from) + n * DAY_MS).toISOString().slice(0, 10));
  const peak = Math.max(0, ...by_day.map((row) => Number(row.cost)));
  const column = (name) => {
    const row = rows.get(name), title = row && `${dayName(name)}: ${priced(row)}, ${calls(row.calls)}`;
    const link = row && { href: linkWith({ day: name }), title, "aria-label": title };
    return row ? having(link, el("a", peak && bar("first", "height", row.cost / peak))) : el("div");
  };
  const dearest = by_day.find((row) => Number(row.cost) === peak);
  return card("", "Cost by day", [timezone, saveButton("day")],
    el("p.muted", peak ? `Peak: ${usd(peak)} on ${dayName(dearest.name)}` : "Nothing was spent."),
    el(length > 62 ? "div.chart.dense" : "div.chart", days.map(column)),
    el("div.row.muted", el("span", dayName(from)), length > 1 && el("span", dayName(to))));
}

function spendTable(by, { rows, more }) {
  const name = (row) => having({ href: linkWith({ [by]: row.name ?? "" }) }, el("a", row.name ?? "(none)"));
  // A model's row counts attempts, which have no fallbacks of their own.
  const counts = by === "model" ? { Attempts: "calls", Failed: "failures" } : { Calls: "calls", Failed: "failures", "~Fell back": "fallbacks" };
  const row = (each) => [name(each), ...Object.values(counts).map((field) => count(each[field])),
    known(each.cache_hits, count), count(each.input_tokens + each.output_tokens), known(each.saved, signed), priced(each)];
  return rows.some((each) => each.name) && card("", `By ${TABLES[by]}`, saveButton(by),
    grid([sentence(TABLES[by]), ...Object.keys(counts), "~Cache hits", "~Tokens", "~Saved", "Cost"], rows.map(row)),
    more && el("p.muted", "The CSV has the rest."));
}

const itsCalls = ({ calls, total }) => calls && card("", "Its calls", calls.length < total.calls && `the last ${calls.length}`, recent(calls, 0));

// A card that stands in until the slow part of the view has come.
function later(title, details, show) {
  const waiting = card("", title, "", el("p.muted", "Adding up…"));
  details.then((spend) => waiting.replaceWith(show(spend) || ""), (error) => waiting.lastChild.replaceChildren(error.message));
  return waiting;
}

function spendView(spend) {
  const { total, saving, cancelled } = spend;
  const filter = ([by, name]) => having({ href: linkWith({ [by]: null }), title: "Remove this filter" }, el("a.chip", `${TABLES[by] ?? by} ${name || "(none)"} ×`));
  const details = spend.details_later && askForSpend(`spend.json?${spendQuery({ details: "" })}`).then((reply) => reply.json());
  const tableOf = (by) => (by === "user" && details
    ? later("By user", details, ({ tables }) => spendTable(by, tables[by]))
    : spend.tables[by] && spendTable(by, spend.tables[by]));
  return [
    keyed("title", el("div.title", el("h2", `${dayName(spend.from)} to ${dayName(spend.to)}`), Object.entries(spend.only).map(filter))),
    spend.incomplete && keyed("incomplete", el("p.problem", "Some calls of these days are left out, since single calls are kept only for ledger-retention-days. A whole month, with no filter, counts them all for an admin or a monitor.")),
    keyed("tiles", el("div.tiles",
      tile("Spend", usd(total.cost), total.unpriced ? `and ${calls(total.unpriced)} of unknown price (+?)` : calls(total.calls)),
      tile("Failed", percent(total.failures, total.calls), [calls(total.failures), cancelled && `; ${count(cancelled)} more given up`]),
      tile("Fallbacks", percent(total.fallbacks, total.calls), calls(total.fallbacks)),
      tile("Cache hits", percent(spend.cache_hits, total.calls), `${calls(spend.cache_hits)}, saving ${usd(spend.cache_saved)}`),
      saving && tile(saving.saved < 0 ? "Cost more by" : "Saved", usd(Math.abs(saving.saved)), "against all on layer\u00a02"))),
    details && Object.keys(spend.only).length ? later("Its calls", details, itsCalls) : itsCalls(spend),
    costByDay(spend),
    ...Object.keys(TABLES).map(tableOf),
    destinations(spend.destinations, "in attempts"),
  ];
}
