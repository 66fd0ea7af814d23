"use strict";

const REFRESH_MS = 5000;
const KEY = "modelreg-key";
const CAUSES = {
  breaker: "breaker open", connection: "no connection", server: "server error", timeout: "timed out",
  rate_limit: "rate limited", budget: "over budget", credentials: "no credentials", local_only: "not local",
  cancelled: "the caller left", no_candidate: "no model could take it", authentication: "key refused",
};
const $ = (selector) => document.querySelector(selector);

// Strings become text nodes, so nothing that a caller or a server wrote is ever read as markup.
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const count = (n) => n.toLocaleString("en-US");
const calls = (n) => `${count(n)} ${n === 1 ? "call" : "calls"}`;
const words = (cause) => CAUSES[cause] ?? cause.replaceAll("_", " ");
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
const clock = (seconds, timeStyle = "short") => new Date(seconds * 1000).toLocaleTimeString("en-GB", { timeStyle });

function usd(amount) {
  const small = amount > 0 && amount < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return Number(amount).toLocaleString("en-US", { style: "currency", currency: "USD", ...small });
}

function card(kind, title, aside, ...content) {
  return el(`section.card${kind}`, el("div.row", el("h2", title), el("span.muted", aside)), ...content);
}

function bar(kind, side, share) {
  const node = el(`i.${kind}`);
  node.style[side] = `${Math.min(100, 100 * share)}%`;
  return node;
}

function tiles({ month, total, fallbacks, latency, saving }) {
  const tile = (label, figure, note) => el("div.card", el("p.muted", label), el("p.figure", figure), el("p.muted", note));
  const monthName = new Date(`${month}-15`).toLocaleString("en-US", { month: "long" });
  const saved = saving?.saved > 0 ? `${usd(saving.saved)} less than all on layer 2` : "at known prices";
  return el("div.tiles",
    tile(`Calls in ${monthName}`, count(total.calls), `${count(total.input_tokens + total.output_tokens)} tokens`),
    tile("Spend", usd(total.cost), total.unpriced ? `and ${calls(total.unpriced)} of unknown price` : saved),
    tile("Fallbacks", percent(total.fallbacks, total.calls), fallbacks.length ? `mostly: ${words(fallbacks[0].cause)}` : "none"),
    tile("Unanswered", percent(total.failures, total.calls), calls(total.failures)),
    tile("Median time", latency ? duration(latency.p50_ms) : "–", latency && `95% within ${duration(latency.p95_ms)}`));
}

function model({ id, runtime, local, health, problem, servers }, role) {
  const server = ({ url, breaker, in_flight }) => el("p.row.muted", el("span", url),
    el("span", in_flight && `${in_flight} in flight · `, `breaker ${breaker.replace("_", "-")}`));
  return el("li",
    el("div.row", el("span.name", id), el(`span.pill.${health}`, health)),
    el("p.muted", [role, runtime, local ? "local" : "not local"].filter(Boolean).join(" · ")),
    servers.map(server),
    problem && el(`p.note.${health}`, problem));
}

const tierTitle = (tier) => (typeof tier === "number" ? `Layer ${tier}` : `Tier ${tier}`);
const askedTier = ({ layer, tier }) => layer ?? (/^layer[12]$/.test(tier) ? null : tier);

function chain({ layer, local_only, models }) {
  const role = (position) => layer && (position ? `backup ${position}` : "primary");
  return card("", layer ? tierTitle(layer) : "Other models", local_only && "local only",
    el("ol", models.map((each, position) => model(each, role(position)))));
}

function traffic(buckets) {
  const peak = Math.max(...buckets.map((bucket) => bucket.calls));
  const column = ({ start, calls: all, fallbacks, failures }) => {
    const rescued = Math.min(fallbacks, all - failures);
    const parts = { first: all - rescued - failures, fallback: rescued, failed: failures };
    const node = el("div", Object.entries(parts).map(([kind, n]) => n && bar(kind, "height", n / peak)));
    node.title = `${clock(start)}: ${calls(all)}, ${fallbacks} by fallback, ${failures} unanswered`;
    return node;
  };
  const legend = [el("span.legend.first", "first choice"), el("span.legend.fallback", "fallback"), el("span.legend.failed", "unanswered")];
  const ticks = [0, 1, 2, 3].map((quarter) => clock(buckets[Math.floor((quarter * buckets.length) / 4)].start));
  return card(".wide", "Traffic, last 24 hours", legend,
    el("p.muted", peak ? `Peak: ${calls(peak)} in ${buckets[0].seconds / 60} minutes` : "No calls."),
    el("div.chart", buckets.map(column)),
    el("div.row.muted", [...ticks, "now"].map((tick) => el("span", tick))));
}

function budgets(all) {
  const budget = ({ scope, cap, spent }) => {
    const share = cap > 0 ? spent / cap : 1;
    return el("li",
      el("div.row", el("span", scope === "total" ? "All models" : scope.replace(/^key:/, "Key ").replace(/^model:/, "")),
        el("span", usd(spent), el("span.muted", ` of ${usd(cap)}`))),
      el("div.meter", bar(share >= 0.98 ? "failed" : share >= 0.8 ? "fallback" : "first", "width", share)));
  };
  return card("", "Budgets", "this month", all.length ? el("ol", all.map(budget)) : el("p.muted", "None is set. Set one with monthly-usd."));
}

function why(call) {
  const { source, error_kind, passed_over, failed } = call, layer = askedTier(call);
  const losses = new Set([...passed_over, ...failed].map(([id, cause]) => `${id}: ${words(cause)}`));
  const named = { explicit_model: "Asked for by name", primary_chat_model: "Default model", custom_strategy: "The application's choice" };
  const intent = source?.startsWith("intent:") ? `, for intent ${source.split(":")[1]}` : "";
  const chosen = named[source] ?? (layer ? `${tierTitle(layer)} ${source?.match(/:(backup|canary)$/)?.[1] ?? "primary"}${intent}` : source);
  return [
    error_kind ? el("span.down", `Unanswered: ${words(error_kind)}`) : chosen,
    losses.size && el("p.muted", [...losses].join("; ")),
  ];
}

function recent(records) {
  const row = (call) => {
    const node = el("tr", [
      el("span.muted", clock(call.started_at, "medium")),
      [call.allowance, call.user_id].filter(Boolean).join(" · ") || "–",
      call.requested_model ?? (call.layer ? `layer${call.layer}` : askedTier(call) ?? "auto"),
      call.model_id ? el(call.fallback_cause ? "span.name.degraded" : "span.name", call.model_id) : "–",
      why(call),
      count(call.usage.input_tokens + call.usage.output_tokens),
      call.cost_nanos === null ? "unknown" : call.cost_nanos ? usd(call.cost_nanos / 1e9) : "free",
      duration(call.latency_ms),
    ].map((content) => el("td", content)));
    node.title = `Request ${call.request_id}`;
    return node;
  };
  const heads = ["When", "Caller", "Asked for", "Answered by", "Why", "Tokens", "Cost", "Time"];
  return card("", "Recent calls", "no prompt or answer is stored", records.length
    ? el("div.scroll", el("table", el("thead", el("tr", heads.map((head) => el("th", head)))), el("tbody", records.map(row))))
    : el("p.muted", "None yet."));
}

function verdict(chains) {
  const models = chains.flatMap((each) => each.models);
  const dead = chains.find((each) => each.layer && each.models.every((one) => one.health === "down"));
  const ailing = new Set(models.filter((one) => ["down", "degraded"].includes(one.health)).map((one) => one.id)).size;
  if (!models.length) return el("span.pill.down", "No model is configured");
  if (dead) return el("span.pill.down", `${tierTitle(dead.layer)} is down`);
  if (ailing) return el("span.pill.degraded", ailing === 1 ? "1 model needs attention" : `${ailing} models need attention`);
  return el("span.pill.healthy", "No known fault");
}

function show(report) {
  $("#verdict").replaceChildren(verdict(report.chains));
  $("#updated").textContent = `Updated ${clock(report.at, "medium")}`;
  $("#forget").textContent = `Forget key ${report.key}`;
  $("#forget").hidden = !report.key;
  const scrolled = $(".scroll")?.scrollLeft ?? 0;
  $("main").replaceChildren(...[
    ...report.problems.map((problem) => el("p.problem", problem)),
    report.month && tiles(report.month),
    el("div.chains", report.chains.map(chain)),
    report.budgets && el("div.split", report.traffic && traffic(report.traffic), budgets(report.budgets)),
    report.calls && recent(report.calls),
  ].filter(Boolean));
  $(".scroll")?.scrollTo(scrolled, 0);
}

function askForKey(refused) {
  sessionStorage.removeItem(KEY);
  for (const part of ["main", "#verdict", "#updated"]) $(part).replaceChildren();
  $("#forget").hidden = true;
  $("#refused").hidden = !refused;
  $("#login").hidden = false;
  $("#key").focus();
}

async function refresh() {
  const key = sessionStorage.getItem(KEY);
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch("status.json", { headers, signal: AbortSignal.timeout(4 * REFRESH_MS) });
    const report = await response.json();
    if (key !== sessionStorage.getItem(KEY)) return;
    if (response.status === 401) return askForKey(Boolean(key));
    if (!response.ok) throw new Error(report.error.message);
    show(report);
    $("main").classList.remove("stale");
  } catch {
    $("#verdict").replaceChildren(el("span.pill.down", "The gateway does not answer"));
    $("main").classList.add("stale");
  }
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("#key").value.trim());
  $("#key").value = "";
  $("#login").hidden = true;
  refresh();
});
$("#forget").addEventListener("click", () => askForKey(false));
setInterval(() => document.hidden || !$("#login").hidden || refresh(), REFRESH_MS);
refresh();
