const REFRESH_MS = 5000;
const STALE_MS = 8500;
const KEY = "modelreg-key";
let loading = null, staleTimer = null, answeredAt = null, spendShown = null, opener = null;

// All that the reader has chosen is in the address, so that it can be shared and Back works.
const place = () => new URLSearchParams(location.hash.slice(1));
const searchedId = () => place().get("request") ?? "";

function placeWith(changes) {
  const found = place();
  for (const [name, value] of Object.entries(changes)) value === null ? found.delete(name) : found.set(name, value);
  return found;
}

const linkWith = (changes) => `#${placeWith({ request: null, ...changes })}`;
const spendQuery = (more) => String(placeWith({ spend: null, request: null, ...more }));

function ask(path, signal) {
  const key = sessionStorage.getItem(KEY);
  return fetch(path, { headers: key ? { authorization: `Bearer ${key}` } : {}, signal });
}

function tell(text) {
  $("#notice").textContent = text;
  $("#notice").hidden = !text;
}

async function askForSpend(path) {
  const response = await ask(path).catch(() => null);
  if (response?.ok) return response;
  const refusal = await response?.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? "The gateway does not answer.");
}

// Adding up may read many records, so it is done once for each choice, and not at each refresh.
async function showView() {
  const isSpend = place().has("spend"), query = spendQuery();
  [$("#now").hidden, $("#spend").hidden] = [isSpend, !isSpend];
  $("#to-now").ariaCurrent = !isSpend;
  $("#to-spend").ariaCurrent = isSpend;
  if (!isSpend) spendShown = null;
  if (!isSpend || spendShown?.query === query) return;
  const own = (spendShown = { query });
  update($("#periods"), periodLinks());
  $("#figures").replaceChildren(el("p.muted", "Adding up…"));
  try {
    const spend = await (await askForSpend(`spend.json?${query}`)).json();
    if (spendShown !== own) return;
    for (const end of ["from", "to"]) $(`#${end}`).value = $(`#${end}`).defaultValue = spend[end];
    $("#figures").replaceChildren(...spendView(spend).filter(Boolean));
  } catch (error) {
    if (spendShown === own) $("#figures").replaceChildren(el("p.problem", error.message));
  }
}

async function saveCsv(by) {
  try {
    const [from, to] = [$("#from").defaultValue, $("#to").defaultValue];
    const text = await (await askForSpend(`spend.csv?${spendQuery({ by, from, to })}`)).text();
    // Without the byte order mark, Excel does not read it as UTF-8.
    const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
    having({ href, download: `spend-by-${TABLES[by] ?? by}-${from}-to-${to}.csv` }, el("a")).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    tell(error.message);
  }
}

function go(hash) {
  if (hash === location.hash) follow();
  else location.hash = hash;
}

function follow() {
  $("#request").hidden = true;
  tell("");
  if (!$("#login").hidden) return;
  showView();
  refresh();
}

function show(report) {
  update($("#verdict"), verdict(report));
  update($("#updated"), [el("span", `Updated ${clock(report.at, "medium")}`)]);
  update($("#forget"), [el("span", `Forget key ${report.key} (${[report.role, report.team].filter(Boolean).join(" in ")})`)]);
  $("#forget").hidden = !report.key;
  update($("#overview"), [
    ...report.alerts.map(explained),
    report.month && tiles(report.month),
    report.queues?.length && queues(report.queues),
    chains(report),
    (report.calls || report.month) && budgets(report),
    report.traffic && traffic(report.traffic),
    report.month && keyed("tables", el("div.tables",
      report.canaries?.map(comparison), teams(report.month.by_team), destinations(report.month.destinations, "attempts this month"))),
  ]);
  const opens = report.request && $("#request").hidden;
  update($("#request"), report.request ? request(report.request) : []);
  $("#request").hidden = !report.request;
  $("main").hidden = false;
  if (opens) $("#request").focus();
  // New calls would push away the row that someone is reading.
  const held = isInUse($("#calls"));
  $("#paused").hidden = !held;
  if (!held) update($("#calls"), report.calls ? recent(report.calls, report.at) : []);
  $("#recent").hidden = $("#search").hidden = !report.calls;
  if ($("main").classList.contains("stale")) tell("");
  $("main").classList.remove("stale");
  showView();
}

function showStale() {
  const since = answeredAt ? `. All below is out of date, from ${moment(answeredAt, Date.now() / 1000)}` : "";
  update($("#verdict"), [pill("down", `The gateway does not answer${since}`)]);
  $("main").classList.add("stale");
  if (searchedId() && $("#request").hidden) tell(`Request ${searchedId()} can't be looked up until the gateway answers.`);
}

function expectAnswer() {
  clearTimeout(staleTimer);
  staleTimer = setTimeout(showStale, STALE_MS);
}

function askForKey(refusal) {
  loading?.abort();
  clearTimeout(staleTimer);
  sessionStorage.removeItem(KEY);
  for (const part of ["#overview", "#figures", "#request", "#calls", "#verdict", "#updated"]) $(part).replaceChildren();
  $("main").hidden = $("#forget").hidden = true;
  spendShown = null;
  $("#refused").textContent = refusal;
  $("#refused").hidden = !refusal;
  $("#login").hidden = false;
  $("#key").focus();
}

async function refresh() {
  const key = sessionStorage.getItem(KEY), id = searchedId();
  loading?.abort();
  const own = (loading = new AbortController());
  try {
    const signal = AbortSignal.any([own.signal, AbortSignal.timeout(4 * REFRESH_MS)]);
    const response = await ask(id ? `status.json?request=${encodeURIComponent(id)}` : "status.json", signal);
    if (response.status === 401) {
      const error = (await response.json().catch(() => null))?.error;
      return askForKey(key && (error && error.code !== "invalid_api_key" ? error.message : "That key was refused."));
    }
    if (!response.ok) throw new Error(response.statusText);
    const report = await response.json();
    show(report);
    answeredAt = report.at;
    expectAnswer();
  } catch {
    if (!own.signal.aborted) showStale();
  } finally {
    if (loading === own) loading = null;
  }
}

function refreshIfWatched() {
  if (!loading && !document.hidden && $("#login").hidden) refresh();
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("#key").value.trim());
  $("#key").value = "";
  $("#login").hidden = true;
  expectAnswer();
  refresh();
});
$("#search").addEventListener("submit", (event) => {
  event.preventDefault();
  opener = $("#id");
  go(linkWith({ request: $("#id").value.trim() }));
});
$("#days").addEventListener("submit", (event) => {
  event.preventDefault();
  spendShown = null;
  go(linkWith({ from: $("#from").value, to: $("#to").value, period: null, day: null }));
});
$("main").addEventListener("click", ({ target }) => {
  if (target.dataset.by) saveCsv(target.dataset.by);
  if (target.matches("a.id")) {
    opener = target;
    if (target.hash === location.hash) $("#request").focus();
  }
  if (target.id === "close") {
    (opener?.checkVisibility() && !$("#request").contains(opener) ? opener : $("#id")).focus();
    history.pushState(null, "", linkWith({}));
    follow();
  }
});
$("#forget").addEventListener("click", () => askForKey(null));
addEventListener("hashchange", follow);
document.addEventListener("visibilitychange", refreshIfWatched);
setInterval(refreshIfWatched, REFRESH_MS);
expectAnswer();
refresh();
