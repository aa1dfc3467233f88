// The row at the top: five questions, each with one figure and a line or two.

const TROUBLES = {
  alarm: "bad",
  failed: "bad",
  alert: "bad",
  silent: "bad",
  "left out": "warn",
  slow: "warn",
  resting: "quiet",
  behind: "warn",
  "not joined": "quiet",
};
const MARGIN = 0.02; // by which a model must beat the trivial answer

/** `lines` are text, or `[tone, text]`. */
function answer(question, { value, unit, tone = "", lines = [] }) {
  const line = (each) => (Array.isArray(each) ? h(`p.${each[0]}`, each[1]) : h("p.quiet", each));
  const headline = h(`strong.${value == null ? "none" : tone}`, value ?? "–", unit && [" ", h("small", unit)]);
  return h("section.card.answer", h("h2", question), headline, h("", lines.filter(Boolean).map(line)));
}

function answersOf(view) {
  return [
    ["Is it learning?", learning(view)],
    ["Does it hold on unseen sites?", holding(view)],
    ["Who is slow or silent?", troubled(view)],
    ["What has it cost?", cost(view)],
    ["Which release is running?", released(view)],
  ];
}

/** The task's headline or else, as where there are no labels, the first metric that there is. */
const leading = (run, scores) => run?.metrics.find((name) => scores[name] != null);

/** Of the models that boards fit for themselves. */
function fittedLine(way, run, scores, words) {
  const name = `${way}_${run.metrics[0]}`;
  return scores[name] != null && `${words}: ${score(run.measures[name], scores[name])}`;
}

/** What the trivial answer scores on the same samples, and a warning if the model does no better. */
function baselineOf(run, scores, name) {
  const [measure, now] = [run.measures[name], scores[name]];
  const baseline = name === run.metrics[0] ? scores[run.baseline] : null;
  const trivial = baseline != null && (measure.share ? now < baseline + MARGIN : now > (1 - MARGIN) * baseline);
  return [baseline, trivial && ["warn", `No better than always ${run.trivial}`]];
}

function learning({ status, run }) {
  const name = leading(run, status.validation);
  const now = status.validation[name];
  if (now == null) return { lines: [status.round ? "There is no validation score." : "No model has been scored yet."] };
  const [measure, [baseline, trivial]] = [run.measures[name], baselineOf(run, status.validation, name)];
  const first = run.curves.validation.find((point) => name in point.metrics);
  let trend = `On validation, at round ${status.validation_round}`;
  // Any model passes most normal samples, so without labelled anomalies a trend would say nothing.
  if (first && first.round < status.validation_round && name === run.metrics[0]) {
    const then = first.metrics[name];
    const words = now === then ? "Unchanged from" : now > then ? "Up from" : "Down from";
    const tone = errorOf(measure, now) < errorOf(measure, then) && !trivial ? "good" : "warn";
    trend = [tone, `${words} ${score(measure, then)} at round\u00a0${first.round}`];
  }
  const against = trivial && status.validation_round ? trivial : null;
  const own = fittedLine("personal", run, status.validation, "With each device's own model");
  const floor = baseline != null && `Without a model: ${score(measure, baseline)}`;
  return { value: score(measure, now), unit: measure.title, lines: [trend, own, against ?? floor] };
}

function whyNoHoldout({ status, run }) {
  if (!run) return "No job has been submitted.";
  if (!run.holdout.length) return "No domain is held out. Name some in evaluation.holdout.";
  const ended = status.state === "done" || status.state === "failed";
  return `${counted(run.holdout.length, "domain")} held out, ${ended ? "and none was scored" : "not scored yet"}.`;
}

/** `[domain, score]`, the worst first. */
function ranked(domains, name, measure) {
  const scored = Object.entries(domains).map(([domain, metrics]) => [domain, metrics[name]]);
  return scored.filter(([, value]) => value != null).sort((a, b) => errorOf(measure, b[1]) - errorOf(measure, a[1]));
}

function holding(view) {
  const { status, run } = view;
  const name = leading(run, status.holdout);
  const now = status.holdout[name];
  if (now == null) return { lines: [whyNoHoldout(view)] };
  const [measure, domains] = [run.measures[name], ranked(status.holdout_domains, name, run.measures[name])];
  const then = run.curves.validation.findLast((point) => point.round === status.holdout_round)?.metrics[name];
  const when = status.holdout_round === status.round ? "" : `, at round ${status.holdout_round}`;
  const lines = [
    status.holdout_round > 0 && baselineOf(run, status.holdout, name)[1],
    then == null
      ? `Held out${when}`
      : `${gap(measure, now - then)}${measure.share ? " points" : ""} against validation${when}`,
    domains.length > 1 && `Worst of ${whole(domains.length)}: ${domains[0][0]}, ${score(measure, domains[0][1])}`,
    fittedLine("adapted", run, status.holdout, "Adapted without labels"),
    status.secure_aggregation && "Secure aggregation shows only their sum",
    status.holdout_missing.length > 0 && ["warn", `Not scored: ${some(status.holdout_missing, 2)}`],
  ];
  return { value: score(measure, now), unit: measure.title, lines };
}

/** `[trouble, rows]`, the gravest first. */
function byTrouble(devices) {
  const groups = Object.keys(TROUBLES).map((trouble) => [trouble, devices.filter((row) => row.trouble === trouble)]);
  return groups.filter(([, rows]) => rows.length);
}

function troubled({ status, devices }) {
  if (!devices.length) return { lines: ["No device is enrolled. The command is fedge enroll."] };
  const [groups, unit] = [
    byTrouble(devices),
    `of ${counted(devices.filter((row) => row.state !== "revoked").length, "device")}`,
  ];
  const online = devices.filter((row) => row.state === "online").length;
  if (!groups.length && !status.coordinator && !status.simulated)
    return { lines: ["No coordinator is up to hear them."] };
  if (!groups.length) return { value: "None", unit, lines: [status.coordinator && `${whole(online)} online`] };
  const [trouble, rows] = groups[0];
  const worst = nearest(rows, (row) => -(row.seconds ?? 0));
  const counts = groups.map(([name, each]) => `${whole(each.length)}\u00a0${name}`).join(", ");
  const lines = [
    [TROUBLES[trouble], counts],
    worst.remarks ? `${worst.name}: ${worst.remarks[0]}` : some(rows.map((row) => row.name)),
  ];
  return { value: whole(sum(groups.map(([, each]) => each.length))), unit, lines };
}

function cost({ status }) {
  const total = status.bytes_up + status.bytes_down;
  if (!total) return { lines: ["Nothing yet."] };
  const lines = [
    `${size(status.bytes_up)} up, ${size(status.bytes_down)} down`,
    status.bytes_float32 > 2 * total && ["good", `${whole(status.bytes_float32 / total)} times less than float32`],
    status.epsilon != null &&
      `Epsilon ${Math.ceil(1000 * status.epsilon - 1e-6) / 1000} of ${status.epsilon_budget} spent`,
  ];
  return { value: size(total), lines };
}

const releaseName = (number) => (Number(number) ? `release ${number}` : "no release");

function released({ status: { rollout } }) {
  if (!rollout) return { lines: ["Nothing has been deployed."] };
  const boards = Object.entries(rollout.boards).sort((a, b) => b[1] - a[1]);
  const total = sum(boards.map(([, count]) => count));
  const others = boards.filter(([number]) => Number(number) !== rollout.serving);
  const lines = [
    rollout.state === "canary" && ["busy", `Release ${rollout.release} is with the canaries`],
    rollout.state === "stopped" && ["bad", `Release ${rollout.release} was stopped`],
    [
      others.length ? "quiet" : "good",
      `On ${whole(rollout.boards[rollout.serving] ?? 0)} of ${counted(total, "board")}`,
    ],
    others.length > 0 &&
      some(
        others.map(([number, count]) => `${whole(count)} on ${releaseName(number)}`),
        2,
      ),
    rollout.refused > 0 && ["warn", `${whole(rollout.refused)} refused it`],
  ];
  return { value: rollout.serving ? `Release ${rollout.serving}` : "None", lines };
}
