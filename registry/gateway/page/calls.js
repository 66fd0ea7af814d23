const tokens = (usage) => count(usage.input_tokens + usage.output_tokens);
const cost = (nanos) => (nanos === null ? "unknown" : usd(nanos / 1e9));
const outcome = (call) => (call.error_kind ? el("span.down", call.why) : call.why);
const linkTo = (id) => having({ href: linkWith({ request: id }) }, el("a.id", id));

// A user's ID begins with its team or key, which are shown beside it.
function caller({ team, allowance, user_id: user }) {
  const owner = [`team:${team}`, `key:${allowance}`].find((each) => `${user}/`.startsWith(`${each}/`));
  return [team, allowance, owner ? user.slice(owner.length + 1) : user].filter(Boolean).join(" · ");
}

function recent(records, now) {
  const row = (call) => {
    const losses = new Set(call.steps.filter((step) => step.lost).map((step) => `${step.model}: ${step.result}`));
    return [
      [el("p", moment(call.started_at, now)), linkTo(call.request_id)],
      caller(call) || "–",
      call.asked_for,
      call.model_id ? el(call.fallback_cause ? "span.name.degraded" : "span.name", call.model_id) : "–",
      [outcome(call), losses.size && el("p.muted", [...losses].join("; "))],
      tokens(call.usage), cost(call.cost_nanos), duration(call.latency_ms),
    ];
  };
  const heads = ["Request", "Caller", "Asked for", "Answered by", "Why", "Tokens", "Cost", "Time"];
  return [records.length ? table(heads, records.map(row)) : el("p.muted", "None yet.")];
}

function request({ id, calls: found, more }) {
  const step = ({ model: name, server, result, lost, usage, cost_nanos, latency_ms }) => [
    [el("span.name", name), server && el("p.muted", server)],
    el(lost ? "span.down" : "span.healthy", result),
    ...(usage ? [tokens(usage), cost(cost_nanos), duration(latency_ms)] : ["–", "–", "–"]),
  ];
  const view = (call) => el("li",
    el("p", outcome(call)),
    el("p.muted", [moment(call.started_at, 0), caller(call), `asked for ${call.asked_for}`].filter(Boolean).join(" · ")),
    call.steps.length ? table(["Model", "Result", "Tokens", "Cost", "Time"], call.steps.map(step)) : el("p.muted", "No model was asked."));
  return [
    el("div.row", el("h2", "Request ", linkTo(id)), having({ type: "button", id: "close" }, el("button", "Close"))),
    found.length ? el("ol", found.map(view)) : el("p.muted", "No call with this ID is in the ledger."),
    more && el("p.muted", `And ${count(more)} earlier under the same ID.`),
  ];
}
