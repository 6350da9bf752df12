// Texts from the cluster reach the document only as text nodes, titles and options.

/**
 * What page.rs writes. Each result lists positions in `texts`.
 * @typedef {object} Data
 * @property {{namespace: string?, policy: string?, workload: string?, fromFiles: boolean, local: boolean}} scope
 * @property {string} time
 * @property {string[]} gaps
 * @property {string?} note
 * @property {string[]} texts
 * @property {number[][]} results
 *
 * @typedef {object} Result
 * @property {string} namespace
 * @property {string} workload
 * @property {string} object
 * @property {string} policy
 * @property {string} action
 * @property {string} outcome
 * @property {string} waiver
 * @property {string} message
 * @property {string} workloadId
 * @property {string} objectId
 * @property {number[]} positions
 *
 * @typedef {"policy" | "namespace" | "action" | "outcome" | "workload"} Filter
 *
 * The results of one row.
 * @typedef {object} Group
 * @property {Result} first
 * @property {Result[]} results
 * @property {Result[]} violations
 *
 * @typedef {object} Column
 * @property {string} title
 * @property {(group: Group) => string | number} value
 * @property {(group: Group) => (Node | string)[]} [show]
 * @property {boolean} [isCount]
 *
 * @typedef {object} Level
 * @property {string} title
 * @property {(results: Result[]) => Group[]} rows
 * @property {Column[]} columns
 * @property {Column} order
 */

/** Only this many rows are in the document at a time, which keeps a large report quick. */
const PAGE_ROWS = 100;
const BARS = 6;
const CLUSTER_SCOPED = "(cluster)";
/** The strictest comes first. */
const ACTIONS = ["deny", "warn", "dryrun"];
/** @type {Record<string, string>} */
const OUTCOMES = { fail: "violation", warn: "violation", error: "error", skip: "waived" };
/** @type {Filter[]} */
const FILTERS = ["policy", "namespace", "action", "outcome", "workload"];
const collator = new Intl.Collator("en", { numeric: true });
const numbers = new Intl.NumberFormat("en");

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
function find(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) {
    throw new Error(`the page has no ${id}`);
  }
  return found;
}

/** @param {string} id */
const part = (id) => find(id, HTMLElement);
/** @param {Filter} name */
const select = (name) => find(name, HTMLSelectElement);
const search = find("search", HTMLInputElement);

/**
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} text
 * @param {string} className
 * @param {() => void} act
 */
function button(text, className, act) {
  const made = element("button", className, text);
  made.addEventListener("click", act);
  return made;
}

/** @type {Data} */
const data = JSON.parse(part("data").textContent);
const lowerTexts = data.texts.map((text) => text.toLowerCase());

/** @type {Result[]} */
const all = data.results.map((positions) => {
  const texts = positions.map((position) => data.texts[position]);
  const [namespace, workload, object, policy, action, result, waiver, message, workloadGroup, objectGroup] = texts;
  const workloadId = `${namespace} ${workloadGroup} ${workload}`;
  const objectId = `${namespace} ${objectGroup} ${object}`;
  const outcome = OUTCOMES[result];
  return { namespace, workload, object, policy, action, outcome, waiver, message, workloadId, objectId, positions };
});

/**
 * @param {Result[]} results
 * @returns {Group}
 */
function groupOf(results) {
  return { first: results[0], results, violations: results.filter((result) => result.outcome === "violation") };
}

/**
 * @param {Result[]} results
 * @param {"policy" | "namespace" | "workloadId"} key
 */
const groupsBy = (results, key) => [...Map.groupBy(results, (result) => result[key]).values()].map(groupOf);

/**
 * @param {Result[]} results
 * @param {(result: Result) => string} value
 */
const distinct = (results, value) => [...new Set(results.map(value))];

/** A policy is written as `Kind/name`, or as `Kind/namespace/name`. @param {string} policy */
const withoutKind = (policy) => policy.slice(policy.indexOf("/") + 1);
const allPolicies = distinct(all, (result) => result.policy);
const policiesByName = Map.groupBy(allPolicies, withoutKind);
/** Keeps the kind where two policies have one name. @param {string} policy */
const policyLabel = (policy) => (policiesByName.get(withoutKind(policy))?.length === 1 ? withoutKind(policy) : policy);

/** @param {string} action */
const actionLabel = (action) => element("span", ACTIONS.includes(action) ? `action ${action}` : "action", action);

/**
 * @param {string} title
 * @param {(group: Group) => number} value
 * @returns {Column}
 */
const count = (title, value) => ({ title, value, isCount: true });

/**
 * A name that filters by itself, and then shows the next level.
 * @param {string} text
 * @param {Partial<Record<Filter, string>>} filters
 * @param {() => Level} next
 */
function link(text, filters, next) {
  return button(text, "link", () => {
    for (const name of FILTERS) {
      const value = filters[name];
      if (value !== undefined) {
        if (name === "workload") {
          fillOptions(name, [value]);
        }
        select(name).value = value;
      }
    }
    showLevel(next());
    applyFilters();
    levelButtons.get(view.level)?.focus();
  });
}

/** @param {Group} group */
const policyLink = ({ first }) => link(policyLabel(first.policy), { policy: first.policy }, () => BY_WORKLOAD);
/** @param {Group} group */
const namespaceLink = ({ first }) => link(first.namespace, { namespace: first.namespace }, () => BY_WORKLOAD);
/** @param {Group} group */
const workloadLink = ({ first: { namespace, workload } }) => link(workload, { namespace, workload }, () => BY_OBJECT);
/** @param {Group} group */
const actionsOf = ({ results }) => distinct(results, (result) => result.action).sort();
/** @param {Group} group */
const policiesOf = ({ results }) => distinct(results, (result) => policyLabel(result.policy)).sort();

/** @satisfies {Record<string, Column>} */
const COLUMNS = {
  policy: {
    title: "Policy",
    value: ({ first }) => withoutKind(first.policy),
    show: (group) => [policyLink(group), element("small", "", group.first.policy.split("/")[0])],
  },
  namespace: { title: "Namespace", value: ({ first }) => first.namespace, show: (group) => [namespaceLink(group)] },
  workload: { title: "Workload", value: ({ first }) => first.workload, show: (group) => [workloadLink(group)] },
  object: { title: "Object", value: ({ first }) => first.object },
  action: {
    title: "Action",
    value: (group) => actionsOf(group).join(),
    show: (group) => actionsOf(group).map(actionLabel),
  },
  outcome: {
    title: "Result",
    value: ({ first }) => (first.waiver ? `waived by ${first.waiver}` : first.outcome),
  },
  message: {
    title: "Message",
    value: ({ first }) => first.message,
    show: ({ first }) => [element("div", "message", first.message)],
  },
  policies: { title: "Policies", value: (group) => policiesOf(group).join(", ") },
  namespaces: count("Namespaces", ({ violations }) => {
    return distinct(violations, (result) => result.namespace).filter((name) => name !== CLUSTER_SCOPED).length;
  }),
  workloads: count("Workloads", ({ violations }) => distinct(violations, (result) => result.workloadId).length),
  objects: count("Objects", ({ violations }) => distinct(violations, (result) => result.objectId).length),
  violations: count("Violations", ({ violations }) => violations.length),
  errors: count("Errors", ({ results }) => results.filter((result) => result.outcome === "error").length),
  waived: count("Waived", ({ results }) => results.filter((result) => result.outcome === "waived").length),
};
const COUNTS = [COLUMNS.objects, COLUMNS.violations, COLUMNS.errors, COLUMNS.waived];

/** @type {Level} */
const BY_POLICY = {
  title: "Policies",
  rows: (results) => groupsBy(results, "policy"),
  columns: [COLUMNS.policy, COLUMNS.action, COLUMNS.namespaces, COLUMNS.workloads, ...COUNTS],
  order: COLUMNS.workloads,
};
/** @type {Level} */
const BY_NAMESPACE = {
  title: "Namespaces",
  rows: (results) => groupsBy(results, "namespace"),
  columns: [COLUMNS.namespace, COLUMNS.workloads, ...COUNTS],
  order: COLUMNS.workloads,
};
/** @type {Level} */
const BY_WORKLOAD = {
  title: "Workloads",
  rows: (results) => groupsBy(results, "workloadId"),
  columns: [COLUMNS.namespace, COLUMNS.workload, COLUMNS.policies, ...COUNTS],
  order: COLUMNS.violations,
};
/** @type {Level} */
const BY_OBJECT = {
  title: "Objects",
  rows: (results) => results.map((result) => groupOf([result])),
  columns: [COLUMNS.namespace, COLUMNS.object, COLUMNS.policy, COLUMNS.action, COLUMNS.outcome, COLUMNS.message],
  order: COLUMNS.namespace,
};

/** @type {{level: Level, order: Column, isDescending: boolean, page: number, results: Result[], rows: Group[]}} */
const view = { level: BY_WORKLOAD, order: BY_WORKLOAD.order, isDescending: true, page: 0, results: all, rows: [] };

const levelButtons = new Map(
  [BY_POLICY, BY_NAMESPACE, BY_WORKLOAD, BY_OBJECT].map((level) => {
    const choose = () => {
      showLevel(level);
      sortRows();
    };
    return [level, button(level.title, "", choose)];
  }),
);

/**
 * Each value is worked out once, and not once for each comparison.
 * @param {Group[]} groups
 * @param {Column} column
 * @param {boolean} isDescending
 */
function sorted(groups, column, isDescending) {
  const valued = groups.map((group) => ({ group, value: column.value(group) }));
  const sign = isDescending ? -1 : 1;
  valued.sort(({ value: a }, { value: b }) => {
    return sign * (typeof a === "number" ? a - Number(b) : collator.compare(a, String(b)));
  });
  return valued.map(({ group }) => group);
}

/**
 * @param {Filter} name
 * @param {string[]} values
 */
function fillOptions(name, values) {
  select(name).replaceChildren(new Option("All", ""));
  for (const value of values.sort(collator.compare)) {
    select(name).add(new Option(value, value));
  }
}

/** @param {Level} level */
function showLevel(level) {
  Object.assign(view, { level, order: level.order, isDescending: Boolean(level.order.isCount) });
  for (const [other, shown] of levelButtons) {
    shown.setAttribute("aria-pressed", String(other === level));
  }
  const headings = level.columns.map((column) => {
    const sort = () => {
      view.isDescending = view.order === column ? !view.isDescending : Boolean(column.isCount);
      view.order = column;
      sortRows();
    };
    const heading = element("th", column.isCount ? "count" : "", button(column.title, "sort", sort));
    heading.setAttribute("scope", "col");
    return heading;
  });
  part("headings").replaceChildren(...headings);
}

function applyFilters() {
  const chosen = FILTERS.map((name) => ({ name, value: select(name).value })).filter(({ value }) => value);
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const hits = words.map((word) => lowerTexts.map((text) => text.includes(word)));
  view.results = all.filter(
    (result) =>
      chosen.every(({ name, value }) => result[name] === value) &&
      hits.every((hit) => result.positions.some((position) => hit[position])),
  );
  part("workload-filter").hidden = !select("workload").value;
  showTotals();
  showCharts();
  sortRows();
}

function showTotals() {
  const group = groupOf(view.results);
  const { violations, namespaces, workloads, objects, errors, waived } = COLUMNS;
  const tiles = [violations, workloads, objects, namespaces, errors, waived].map((column) => {
    const number = numbers.format(Number(column.value(group)));
    const isLowerBound = data.gaps.length > 0 && column === violations;
    return element(
      "div",
      "",
      element("dt", "", column.title),
      element("dd", "", `${isLowerBound ? "≥ " : ""}${number}`),
    );
  });
  part("totals").replaceChildren(...tiles);
}

function showCharts() {
  const { violations } = groupOf(view.results);
  showChart("policy-chart", groupsBy(violations, "policy"), "workloadId", policyLink);
  if (data.scope.namespace || select("namespace").value) {
    part("place-caption").textContent = "Violating objects by workload";
    showChart("place-chart", groupsBy(violations, "workloadId"), "objectId", workloadLink);
  } else {
    part("place-caption").textContent = "Violating workloads by namespace";
    showChart("place-chart", groupsBy(violations, "namespace"), "workloadId", namespaceLink);
  }
  part("charts").style.display = violations.length > 0 ? "" : "none";
}

/**
 * One bar for each of the largest groups. Each thing in a bar counts once, under its strictest action.
 * @param {string} id
 * @param {Group[]} groups
 * @param {"workloadId" | "objectId"} counted
 * @param {(group: Group) => HTMLElement} label
 */
function showChart(id, groups, counted, label) {
  const size = counted === "workloadId" ? COLUMNS.workloads : COLUMNS.objects;
  const largest = sorted(groups, size, true).slice(0, BARS);
  const items = largest.map((group) => {
    const [bar, seen, spoken] = [element("span", "bar"), new Set(), /** @type {string[]} */ ([])];
    for (const action of ACTIONS) {
      const before = seen.size;
      for (const result of group.violations.filter((violation) => violation.action === action)) {
        seen.add(result[counted]);
      }
      if (seen.size > before) {
        const segment = element("span", action);
        segment.style.width = `${(100 * (seen.size - before)) / Number(size.value(largest[0]))}%`;
        bar.append(segment);
        spoken.push(`${seen.size - before} under ${action}`);
      }
    }
    bar.setAttribute("role", "img");
    bar.title = spoken.join(", ");
    return element("li", "", label(group), bar, element("span", "count", numbers.format(Number(size.value(group)))));
  });
  const chart = part(id);
  chart.replaceChildren(...items);
  const rest =
    groups.length > BARS ? [element("span", "rest", `The first ${BARS} of ${numbers.format(groups.length)}`)] : [];
  chart.nextElementSibling?.remove();
  chart.after(element("p", "legend", ...ACTIONS.map(actionLabel), ...rest));
}

function sortRows() {
  view.rows = sorted(view.level.rows(view.results), view.order, view.isDescending);
  view.level.columns.forEach((column, index) => {
    const direction = view.isDescending ? "descending" : "ascending";
    part("headings").children[index].setAttribute("aria-sort", column === view.order ? direction : "none");
  });
  showPage(0);
}

/**
 * @param {Group} group
 * @param {Column} column
 */
function cell(group, column) {
  const value = column.value(group);
  if (typeof value === "number") {
    return element("td", value === 0 ? "count zero" : "count", numbers.format(value));
  }
  return element("td", "", ...(column.show?.(group) ?? [value]));
}

/** @param {number} page */
function showPage(page) {
  const lastPage = Math.max(0, Math.ceil(view.rows.length / PAGE_ROWS) - 1);
  view.page = Math.min(Math.max(page, 0), lastPage);
  const start = view.page * PAGE_ROWS;
  const shown = view.rows.slice(start, start + PAGE_ROWS);
  const rows = shown.map((group) => element("tr", "", ...view.level.columns.map((column) => cell(group, column))));
  part("rows").replaceChildren(...rows);
  const [from, to, total] = [start + 1, start + shown.length, view.rows.length].map(numbers.format);
  part("shown").textContent = shown.length > 0 ? `${from}–${to} of ${total}` : "No rows";
  // A button that is really disabled would lose the keyboard's focus.
  part("previous").setAttribute("aria-disabled", String(view.page === 0));
  part("next").setAttribute("aria-disabled", String(view.page === lastPage));
  part("empty").hidden = shown.length > 0;
}

function showHeader() {
  const { namespace, policy, workload, fromFiles, local } = data.scope;
  const facts = [
    namespace ? `Namespace ${namespace}` : "All namespaces",
    policy && `policy ${policy}`,
    workload && `workload ${workload}`,
    fromFiles && "policies from files",
    local ? "checked locally" : "from audit",
    data.time.replace("T", " ").replace("Z", " UTC"),
  ];
  part("scope").textContent = facts.filter(Boolean).join(" · ");
  part("note").textContent = data.note;
  part("incomplete").hidden = data.gaps.length === 0;
  part("gaps").replaceChildren(...data.gaps.map((gap) => element("li", "", gap)));
  const none = data.note ? "No violations among the objects that exist." : "No violations.";
  const nothing = data.gaps.length > 0 ? "It is not known whether there are violations." : none;
  part("empty").textContent = all.length > 0 ? "No result matches the filters." : nothing;
}

function start() {
  showHeader();
  for (const name of FILTERS) {
    fillOptions(name, name === "workload" ? [] : distinct(all, (result) => result[name]));
  }
  part("levels").append(...levelButtons.values());
  const filters = find("filters", HTMLFormElement);
  search.addEventListener("input", applyFilters);
  for (const name of FILTERS) {
    select(name).addEventListener("change", applyFilters);
  }
  filters.addEventListener("submit", (event) => event.preventDefault());
  part("clear").addEventListener("click", () => {
    filters.reset();
    applyFilters();
  });
  part("previous").addEventListener("click", () => showPage(view.page - 1));
  part("next").addEventListener("click", () => showPage(view.page + 1));
  showLevel(BY_WORKLOAD);
  applyFilters();
}

start();
