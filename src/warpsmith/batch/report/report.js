"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Every string becomes a text node here, so none is ever read as markup.
function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const digits = (value) =>
  value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
const amount = (value, unit) => (typeof value === "number" ? digits(value) + unit : "");
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const list = (value) => (Array.isArray(value) ? value : []);

// The curve

function pointAt(p) {
  const x = (byId("plot").width.baseVal.value * p) / data.curve.range;
  byId("cursor").setAttribute("transform", `translate(${x})`);
  byId("cursor-p").textContent = p.toFixed(2);
  for (const [line, speedups] of Object.entries(data.curve.lines)) {
    const share = speedups.filter((speedup) => speedup > p).length / speedups.length;
    byId(`cursor-${line}`).textContent = `${(100 * share).toFixed(1)}%`;
  }
}

byId("plot").addEventListener("pointermove", (event) => {
  const box = event.target.getBoundingClientRect();
  pointAt(Math.max(0, Math.round((100 * data.curve.range * (event.clientX - box.left)) / box.width) / 100));
});
byId("plot").addEventListener("pointerleave", () => pointAt(1));
pointAt(1);

// The table

const body = byId("results").tBodies[0];
const headings = [...byId("results").tHead.rows[0].cells];
const chips = [...document.querySelectorAll(".filters button")];
const rows = [...body.rows].map((node, index) => {
  const row = data.rows[index];
  const notes = [...row.verdict.diagnostics, ...row.verdict.warnings].map((note) => note.message);
  const texts = [row.problem, row.file, row.status, ...row.marks, row.verdict.message, ...notes];
  return { ...row, node, words: texts.join("\n").toLowerCase(), hash: node.querySelector("a").hash };
});
let order = rows;

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const pressed = (kind) => chips.filter((chip) => chip.ariaPressed === "true").flatMap((chip) => chip.dataset[kind] ?? []);
  const [statuses, marks] = [pressed("status"), pressed("mark")];
  const level = byId("level")?.value;
  for (const row of rows) {
    row.node.hidden = !(
      words.every((word) => row.words.includes(word)) &&
      (!statuses.length || statuses.includes(row.status)) &&
      (!marks.length || marks.some((mark) => row.marks.includes(mark))) &&
      (!level || row.node.dataset.level === level)
    );
  }
  const shown = rows.filter((row) => !row.node.hidden).length;
  byId("shown").textContent = `${digits(shown)} of ${digits(rows.length)}`;
}

function sort(heading) {
  const numeric = heading.classList.contains("number");
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric;
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.ariaSort = descending ? "descending" : "ascending";
  const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = rows.map((row) => {
    const cell = row.node.cells[heading.cellIndex];
    return { row, key: numeric ? cell.dataset.value : cell.textContent };
  });
  // Rows with no value come last, whichever way the rest run.
  keyed.sort((a, b) => (a.key === "") - (b.key === "") || (descending ? -1 : 1) * compare(a.key, b.key));
  order = keyed.map(({ row }) => row);
  body.replaceChildren();
  for (const row of order) body.append(row.node);
}

for (const heading of headings) heading.addEventListener("click", () => sort(heading));
for (const chip of chips) {
  chip.addEventListener("click", () => {
    chip.ariaPressed = String(chip.ariaPressed !== "true");
    filter();
  });
}
byId("search").addEventListener("input", filter);
byId("level")?.addEventListener("change", filter);
filter();

// Source code

// A solution is Python with CUDA inside its long strings, so one small grammar colours both.
const KEYWORDS =
  "and as assert auto bool break class const constexpr continue def double elif else except float for " +
  "from if import in int lambda not or pass raise return static struct template try typename unsigned " +
  "void while with None True False __global__ __device__ __shared__ __restrict__ __syncthreads";
const TOKEN = new RegExp(
  [
    String.raw`"""|'''`,
    String.raw`(?<keyword>#(?:include|define|pragma|if|ifdef|ifndef|else|endif)\b|\b(?:${KEYWORDS.replaceAll(" ", "|")})\b)`,
    String.raw`(?<comment>#.*|(?<=(?:^|[;{},]) *)//.*)`,
    String.raw`(?<string>"[^"]*"|'[^']*')`,
    String.raw`(?<numeral>\b\d[\w.]*)`,
  ].join("|"),
  "g",
);
const LONGEST_COLOURED_LINE = 400;

function coloured(line) {
  if (line.length > LONGEST_COLOURED_LINE) return line;
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(line.slice(end, match.index), make("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  return [parts, line.slice(end)];
}

const notesOf = (report) => [
  ...list(report?.diagnostics).map((note) => ({ ...note, tone: "error" })),
  ...list(report?.warnings).map((note) => ({ ...note, tone: "warning" })),
];

const noteBox = (note) => make("div", `note ${note.tone}`, note.message, note.hint && `\nhint: ${note.hint}`);

// Each note stands under its line. Those with no line in this text come first.
function listing(text, notes = []) {
  const lines = String(text).trimEnd().split("\n");
  const code = make("div", "code");
  lines.forEach((line, index) => {
    const here = notes.filter((note) => note.line === index + 1);
    const node = make("div", here.length ? "code-line marked" : "code-line", coloured(line));
    node.dataset.line = index + 1;
    code.append(node, ...here.map(noteBox));
  });
  return [notes.filter((note) => lines[note.line - 1] === undefined).map(noteBox), code];
}

// Its content is made only when it is opened, since an episode can hold many long files.
function folded(title, content, open = false) {
  const details = make("details", "", make("summary", "muted", title));
  const fill = () => details.childElementCount === 1 && details.append(make("div", "", content()));
  details.addEventListener("toggle", fill);
  details.open = open;
  if (open) fill();
  return details;
}

// A row in full

const badge = (status) => make("span", `status ${/^\w+$/.test(status) ? status : ""}`, status);
const section = (title, remark) => make("h3", "", title, remark && make("span", "muted", remark));

function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return make("dl", "facts", known.map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value))));
}

function jumpTo(note) {
  const button = make("button", "", `line ${note.line}`);
  const line = () => byId("solution").querySelector(`[data-line="${Number(note.line)}"]`);
  button.addEventListener("click", () => line()?.scrollIntoView({ block: "center" }));
  return [button, " "];
}

// On a CPU the kernels' times come from a profiler, which distorts them.
function kernelTable({ kernels, device }) {
  const columns = device === "cpu" ? 2 : 3;
  const cells = (tag, [first, ...rest]) => make("tr", "", make(tag, "", first), rest.slice(0, columns).map((c) => make(tag, "number", c)));
  return make(
    "table",
    "kernels",
    cells("th", ["kernel", "whose", "launches", "time µs"]),
    kernels.map((k) => cells("td", [k.name, k.own ? "its own" : "library", k.launches, amount(k.time_us, "")])),
  );
}

function verdictView(row) {
  const verdict = row.verdict;
  const notes = notesOf(verdict);
  const placed = notes.filter((note) => note.line);
  const source = data.sources[row.source];
  const worst = verdict.largest_error;
  return [
    make("p", "prose", badge(row.status), " ", row.marks.map((mark) => [make("span", "status warning", mark), " "]), verdict.message),
    facts({
      speedup: amount(verdict.speedup, "×"),
      time: amount(verdict.time_us, " µs"),
      eager: amount(verdict.reference_time_us, " µs"),
      "share of the roofline": amount(verdict.limit_share && 100 * verdict.limit_share, "%"),
      "not tested": list(verdict.untested).join(", "),
      "torch.compile": amount(verdict.compile_time_us, " µs"),
      "wall time": amount(verdict.wall_time_us, " µs"),
      "peak memory": verdict.peak_memory_bytes ? amount(verdict.peak_memory_bytes / 2 ** 20, " MiB") : "",
      "largest error": worst?.size ? `${worst.size.toExponential(1)}, with ${worst.inputs}` : verdict.max_error?.toExponential(1),
      tolerance: verdict.tolerance?.toExponential(1),
      builds: [...new Set(verdict.builds.map((build) => build.route))].join(", "),
      seed: verdict.seed,
    }),
    verdict.notes.map((message) => noteBox({ message, tone: "neutral" })),
    verdict.kernels.length > 0 && folded(`Kernels (${verdict.kernels.length})`, () => kernelTable(verdict)),
    verdict.output.trim() && folded("What it printed", () => make("pre", "box", verdict.output)),
    row.problem_source !== null && folded("The problem", () => listing(data.sources[row.problem_source])),
    source === undefined
      ? notes.map(noteBox)
      : [
          section("Solution", row.file),
          placed.length > 0 && make("p", "", placed.map(jumpTo)),
          Object.assign(make("div", "", listing(source, notes)), { id: "solution" }),
        ],
  ];
}

function callView(call) {
  const remarks = joined(
    amount(call.seconds, " s"),
    call.from_fence && "taken from a code fence",
    call.counted === false && "not counted",
  );
  const notes = notesOf(call.data);
  return make(
    "div",
    "call",
    make("p", "prose", make("b", "", call.name), " ", badge(call.status ?? "not run"), " ", make("span", "muted", remarks)),
    call.code
      ? folded("Code", () => listing(call.code, notes), notes.some((note) => note.line))
      : call.arguments && make("pre", "box", call.arguments),
    make("div", "", make("p", "label", "reply"), make("pre", "box", call.reply)),
  );
}

function turnView(turn) {
  const costs = joined(
    amount(turn.tokens_in, " tokens in"),
    amount(turn.tokens_out, " out"),
    amount(turn.model_seconds, " s in the model"),
    amount(turn.tool_seconds, " s in tools"),
    turn.finish_reason === "length" && "cut off",
  );
  return make(
    "article",
    "turn",
    section(`Turn ${turn.turn}`, costs),
    turn.reasoning && folded("Reasoning", () => make("p", "prose reasoning", turn.reasoning), true),
    turn.content && make("p", "prose", turn.content),
    list(turn.calls).map(callView),
    turn.notice && noteBox({ message: turn.notice, tone: "neutral" }),
  );
}

const EVENT_VIEWS = {
  turn: turnView,
  round: (round) => [
    section(`Round ${round.round}`),
    folded("System message", () => make("pre", "box", round.system)),
    folded("Prompt", () => make("pre", "box", round.prompt)),
  ],
  outcome: ({ round, ending, fallback, verdict }) =>
    make(
      "p",
      "prose",
      `Round ${round} ended: ${String(ending).replaceAll("_", " ")}. `,
      fallback && "Its best checked solution was judged. ",
      verdict && [badge(verdict.status), " ", verdict.message],
    ),
};

// The turns of a large run are compressed.
async function unpack(text) {
  if (typeof text !== "string") return text;
  const bytes = new Blob([Uint8Array.from(atob(text), (character) => character.charCodeAt(0))]);
  return new Response(bytes.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function episodeView({ model, message, totals, events }) {
  return [
    section("Episode", joined(model, message)),
    facts({
      turns: totals.turns,
      calls: totals.calls,
      "tokens in": amount(totals.tokens_in, ""),
      "tokens out": amount(totals.tokens_out, ""),
      "in the model": amount(totals.model_seconds, " s"),
      "in tools": amount(totals.tool_seconds, " s"),
    }),
    (await unpack(events)).map((event) => EVENT_VIEWS[event.type](event)),
  ];
}

// The open row is in the address, so that it can be linked to.

const dialog = byId("detail");
let pressedOutside = false;
const openRow = () => rows.find((row) => row.hash === location.hash);

function neighbour(step) {
  const shown = order.filter((row) => !row.node.hidden);
  return shown[shown.indexOf(openRow()) + step];
}

function move(step) {
  const row = neighbour(step);
  if (row) location.replace(row.hash);
}

async function show() {
  const row = openRow();
  if (!row) return dialog.close();
  const content = make("div", "", verdictView(row), row.episode && (await episodeView(row.episode)));
  if (row !== openRow()) return;
  byId("detail-title").replaceChildren(row.problem, make("span", "muted", `sample ${row.sample}`));
  byId("detail-body").replaceChildren(...content.childNodes);
  byId("previous").disabled = !neighbour(-1);
  byId("next").disabled = !neighbour(1);
  if (!dialog.open) dialog.showModal();
  byId("detail-body").scrollTop = 0;
  byId("detail-body").focus(); // The keys that scroll go to what has the focus.
}

body.addEventListener("click", (event) => {
  if (!event.target.closest("a")) event.target.closest("tr").querySelector("a").click();
});
byId("previous").addEventListener("click", () => move(-1));
byId("next").addEventListener("click", () => move(1));
byId("close").addEventListener("click", () => dialog.close());
// A selection that is dragged out of the row also ends with a click outside it.
dialog.addEventListener("pointerdown", (event) => (pressedOutside = event.target === dialog));
dialog.addEventListener("click", (event) => pressedOutside && event.target === dialog && dialog.close());
dialog.addEventListener("close", () => !dialog.open && openRow() && location.replace("#rows"));
document.addEventListener("keydown", (event) => {
  const step = { j: 1, k: -1 }[event.key];
  if (step && dialog.open && !event.ctrlKey && !event.metaKey) move(step);
});
window.addEventListener("hashchange", show);
show();
