const MAX_ALERTS = 12;

function verdict({ alerts, checking }) {
  if (!alerts.length) return [checking ? pill("unchecked", "Checking the servers") : pill("healthy", "No known fault")];
  const more = alerts.length - MAX_ALERTS;
  return [...alerts.slice(0, MAX_ALERTS).map(({ health, text }) => pill(health, text)), more > 0 && pill(alerts[MAX_ALERTS].health, `and ${more} more`)];
}

function explained({ subject, text, details }) {
  return details.length && keyed(subject, el("section.problem", el("h2", text), el("ul", details.map((line) => el("li", line)))));
}

function tiles({ month, total, cancelled, main_cause, latency, saving, counts }) {
  const monthName = new Date(`${month}-15`).toLocaleString("en-US", { month: "long" });
  const saved = saving?.saved > 0 ? `${usd(saving.saved)} less than all on layer\u00a02` : "at known prices";
  const unanswered = total.failures + cancelled;
  return keyed("tiles", el("div.tiles",
    tile(`Calls in ${monthName}`, count(total.calls), `${count(total.input_tokens + total.output_tokens)} tokens`),
    tile("Spend", usd(total.cost), total.unpriced ? `and ${calls(total.unpriced)} of unknown price` : saved),
    tile("Fallbacks", percent(total.fallbacks, total.calls), main_cause ? `mostly: ${main_cause}` : "none"),
    tile("Unanswered", percent(unanswered, total.calls), [calls(unanswered), cancelled && `, ${count(cancelled)} given up`]),
    tile("Median time", latency ? duration(latency.p50_ms) : "–", latency && `95% within ${duration(latency.p95_ms)}`),
    Object.entries(counts).map(([label, n]) => tile(label, percent(n, total.calls), calls(n)))));
}

function model({ id, runtime, local, finding, servers }, role) {
  const server = ({ url, breaker, in_flight, finding: { health } }) => el("p.row.muted", el("span", url),
    el("span", in_flight && `${in_flight} in flight · `, servers.length > 1 && el(`span.${health}`, `${health} · `),
      `breaker ${breaker.replace("_", "-")}`));
  return keyed(id, el("li",
    el("div.row", el("span.name", id), pill(finding.health)),
    el("p.muted", [role, runtime, local ? "local" : "not local"].filter(Boolean).join(" · ")),
    servers.map(server),
    note(finding.health, finding.problem),
    finding.detail && el("p.muted", finding.detail)));
}

function lastCall({ at, model_id, cause }, now) {
  const ending = model_id ? [" was answered by ", el("span.name", model_id), cause && `, as a fallback (${cause})`] : ` got no answer: ${cause}`;
  return [`The last call, at ${moment(at, now)},`, ending];
}

function tier({ title, local_only, health, models, canary, canary_percent, shares, last_call, answered }, now) {
  const role = ({ id }, position) => {
    if (Object.keys(shares).length) return shares[id] ? `${Math.round(100 * shares[id])}% by weight` : "backup";
    return position ? `backup ${position}` : "primary";
  };
  const total = answered.reduce((sum, [, n]) => sum + n, 0);
  const latest = answered.map(([id, n]) => (id ? `${n} by ${id}` : `${n} unanswered`)).join(", ");
  const tone = !last_call?.cause ? "muted" : health === "down" ? "down" : "degraded";
  return card("", title, local_only && "local only",
    el("div.latest",
      el(`p.${tone}`, last_call ? lastCall(last_call, now) : "None of the latest calls was for this tier."),
      total > 1 && el("p.muted", `Last ${calls(total)}: ${latest}`)),
    el("ol",
      models.map((each, position) => model(each, role(each, position))),
      canary && keyed("canary:", model(canary, `canary for ${canary_percent}%`))));
}

function chains({ tiers, others, more_models, at }) {
  return keyed("chains", el("div.chains",
    tiers.map((each) => tier(each, at)),
    others.length && card("", "Other models", more_models && `and ${more_models} more, with no known fault`,
      el("ol", others.map((each) => model(each))))));
}

function comparison({ tier: name, primary, canary, worse, verdict: said }) {
  const row = (label, figure) => [label, figure(primary), figure(canary)];
  return card("", `Canary of ${name}`, "this month",
    grid(["", "Primary", "Canary"], [
      row("Model", ({ usage }) => el("span.name", usage.name)),
      row("Calls", ({ usage }) => count(usage.calls)),
      row("Failed", ({ usage }) => percent(usage.failures, usage.calls)),
      row("Fell back", ({ usage }) => percent(usage.fallbacks, usage.calls)),
      row("Median answer", ({ latency }) => (latency ? duration(latency.p50_ms) : "–")),
      row("Cost a call", ({ usage }) => usd(usage.cost / usage.calls) + (usage.unpriced ? " +?" : "")),
    ]),
    el(worse ? "p.degraded" : "p", said),
    el("p.muted", "This shows nothing about the quality of its answers."));
}

function destinations(rows, aside) {
  const row = ({ server, local, masked, clear }) => [server, count(local), count(masked), count(clear)];
  return rows.length && card("", "Where prompts went", aside, grid(["Destination", "Stayed local", "Left masked", "Left in clear"], rows.map(row)));
}

function traffic(buckets) {
  const peak = Math.max(...buckets.map((bucket) => bucket.calls));
  const column = ({ start, calls: all, fallbacks, failures, cancelled }) => {
    const failed = failures + cancelled, rescued = Math.min(fallbacks, all - failed);
    const parts = { first: all - rescued - failed, fallback: rescued, failed };
    const title = `${clock(start)}: ${calls(all)}, ${fallbacks} by fallback, ${failed} unanswered`;
    return having({ title }, el("div", Object.entries(parts).map(([kind, n]) => n && bar(kind, "height", n / peak))));
  };
  const legend = [el("span.legend.first", "first choice"), el("span.legend.fallback", "fallback"), el("span.legend.failed", "unanswered")];
  const ticks = [0, 1, 2, 3].map((quarter) => clock(buckets[Math.floor((quarter * buckets.length) / 4)].start));
  return card("", "Traffic, last 24 hours", legend,
    el("p.muted", peak ? `Peak: ${calls(peak)} in ${buckets[0].seconds / 60} minutes` : "No calls."),
    el("div.chart", buckets.map(column)),
    el("div.row.muted", [...ticks, "now"].map((tick) => el("span", tick))));
}

function budgets({ budgets: configured, more_budgets, user_budgets: users = [], role, at }) {
  const all = [...users.filter((each) => each.refused_at), ...configured, ...users.filter((each) => !each.refused_at)];
  const marks = { healthy: "first", degraded: "fallback", down: "failed" };
  const budget = ({ scope, title, period, health, problem, refused_at, cap, spent }) => keyed(period + scope, el("li",
    el("div.row", el("span", sentence(title), el("span.muted", period === "daily" ? " today" : " this month")),
      cap !== null && el("span", usd(spent), el("span.muted", ` of ${usd(cap)}`))),
    cap !== null && el("div.meter", bar(marks[health], "width", cap > 0 ? spent / cap : 1)),
    note(health, problem && `it ${problem}`),
    refused_at && el("p.muted", `Last refused a call at ${moment(refused_at, at)}`)));
  const none = role === "caller" ? "You have none of your own." : "None is set, or none is used yet. Set one with monthly-usd.";
  return card(".budgets", "Budgets", "", all.length ? el("ol", all.map(budget)) : el("p.muted", none),
    more_budgets && el("p.muted", `And ${count(more_budgets)} more, further from their limits.`));
}

function queues(rows) {
  const row = ({ name, kind, interactive, background, longest_wait_ms }) => [
    [el("span.name", name), el("p.muted", kind.replace("_", " "))], count(interactive), count(background), duration(longest_wait_ms),
  ];
  return card("", "Queues", "calls that wait now, in all processes", grid(["Waiting for", "Interactive", "Background", "Longest"], rows.map(row)));
}

function teams(rows) {
  const name = (team) => having({ href: `#spend&team=${encodeURIComponent(team.name)}` }, el("a", team.name));
  const row = (team) => [name(team), count(team.calls), count(team.input_tokens + team.output_tokens), usd(team.cost)];
  return rows.length && card("", "Teams", "that spent most this month", grid(["Team", "Calls", "~Tokens", "Cost"], rows.map(row)));
}
