//! Generates expressions from `grammar.txt`, and the values that they read from `data.txt`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use witgate_fuzz::Random;

/// How many values of each sort an expression can choose from.
const VARIANTS: usize = 4;
const JSON_SORTS: [&str; 4] = ["int", "index", "double", "bool"];
const LONGEST_TEXT: usize = 80;

type Sections = BTreeMap<&'static str, Vec<&'static str>>;

/// The variables of every policy, which the grammar reads.
pub(crate) fn variables() -> Value {
    let variables = [
        ("subject", "object == null ? oldObject : object"),
        ("data", "variables.subject.?spec.data.orValue(params.data)"),
        ("containers", "variables.subject.?spec.template.spec.containers.orValue(variables.data.containers)"),
        ("count", "size(variables.containers)"),
        ("doubles", "variables.data.ints[0].map(item, double(item) / 4.0)"),
        ("maybe", "variables.data.map[?0]"),
        ("failing", "variables.subject.absent"),
    ];
    variables.iter().map(|(name, expression)| json!({"name": name, "expression": expression})).collect()
}

fn sections(file: &'static str, separator: &str) -> Sections {
    let (mut sections, mut name) = (Sections::new(), "");
    for line in file.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let heading = line.strip_prefix('[').and_then(|line| line.strip_suffix(']'));
        match heading.filter(|heading| heading.chars().all(|c| c.is_ascii_alphabetic() || c == '.')) {
            Some(heading) => name = heading,
            None => sections.entry(name).or_default().extend(line.split(separator)),
        }
    }
    sections
}

pub(crate) struct Grammar {
    forms: Sections,
    samples: Sections,
    /// How many levels each section takes at least.
    heights: BTreeMap<&'static str, usize>,
}

impl Grammar {
    pub(crate) fn new() -> Self {
        let (forms, samples) = (sections(include_str!("grammar.txt"), " ¦ "), sections(include_str!("data.txt"), " "));
        let mut grammar = Self { forms, samples, heights: BTreeMap::new() };
        for _ in 0..grammar.forms.len() {
            let lowest = |forms: &[&str]| forms.iter().filter_map(|form| grammar.height(form)).min();
            grammar.heights = grammar.forms.iter().filter_map(|(name, forms)| Some((*name, lowest(forms)?))).collect();
        }
        grammar
    }

    fn height(&self, form: &str) -> Option<usize> {
        let names = form.split('‹').skip(1).filter_map(|rest| rest.split('›').next());
        let mut sections = names.filter(|name| self.forms.contains_key(name));
        sections.try_fold(0, |height, name| Some(height.max(self.heights.get(name)? + 1)))
    }

    /// An expression of a section, which nests a few levels.
    pub(crate) fn expression(&self, random: &mut Random, section: &str) -> String {
        let depth = 3 + random.below(4);
        self.expand(random, section, depth, &mut Vec::new())
    }

    /// `scope` has the section of each macro's variable.
    fn expand(&self, random: &mut Random, name: &str, depth: usize, scope: &mut Vec<&'static str>) -> String {
        if let Some(sort) = name.strip_prefix("data.") {
            return format!("variables.data.{sort}[{}]", random.below(VARIANTS));
        } else if let Some(sort) = name.strip_prefix("literal.") {
            return self.sample(random, sort).to_string();
        }
        let variables: Vec<_> = (0..scope.len()).filter(|at| scope[*at] == name).collect();
        if !variables.is_empty() && !random.one_in(3) {
            return format!("v{}", random.among(&variables));
        }
        let fits = |form: &&&str| self.height(form).unwrap() <= depth.max(self.heights[name]);
        let forms: Vec<_> = self.forms[name].iter().filter(fits).collect();
        let (mut rest, mut out, outer) = (**random.among(&forms), String::new(), scope.len());
        while let Some(start) = rest.find(['‹', '«']) {
            out.push_str(&rest[..start]);
            let (mark, after) = rest[start..].split_once(['›', '»']).unwrap();
            match mark.strip_prefix('«') {
                Some(section) => {
                    out.push_str(&format!("v{}", scope.len()));
                    scope.push(section);
                }
                None => out.push_str(&self.expand(random, &mark['‹'.len_utf8()..], depth.saturating_sub(1), scope)),
            }
            rest = after;
        }
        scope.truncate(outer);
        out + rest
    }

    pub(crate) fn sample(&self, random: &mut Random, sort: &str) -> Value {
        let sample = *random.among(&self.samples[sort]);
        if JSON_SORTS.contains(&sort) { sample.parse().unwrap() } else { sample.replace('·', " ").into() }
    }

    fn value(&self, random: &mut Random, sort: &str) -> Value {
        let Some(pieces) = self.samples.get(&*format!("{sort}.pieces")).filter(|_| random.one_in(3)) else {
            return self.sample(random, sort);
        };
        let text = random.edited(&self.samples[sort], &pieces.join(" ")).replace('·', " ");
        // The API server works through every digit of a quantity such as 1e99999999.
        let power = text.rsplit(['e', 'E']).next().filter(|_| sort == "quantity" && text.contains(['e', 'E']));
        // Whether text may come before an IPv6 host depends on the patch release of Go.
        let precedes_bracket = sort == "url" && text.match_indices('[').any(|(at, _)| !text[..at].ends_with("//"));
        // Go's strings can hold bytes that are not UTF-8.
        let is_binary = text.split('%').skip(1).any(|escape| escape.starts_with(|c| "89abcdefABCDEF".contains(c)));
        if text.len() > LONGEST_TEXT || is_binary || precedes_bracket || power.is_some_and(|power| power.len() > 4) {
            self.sample(random, sort)
        } else {
            text.into()
        }
    }

    fn any(&self, random: &mut Random) -> Value {
        if random.one_in(4) {
            let sort = random.pick("int double text number");
            self.value(random, sort)
        } else {
            random.json(2)
        }
    }

    /// What `variables.data` holds.
    pub(crate) fn data(&self, random: &mut Random) -> Value {
        let mut data = json!({"containers": self.containers(random)});
        let simple = self.samples.keys().filter(|sort| !sort.ends_with(".pieces"));
        for sort in simple.copied().chain(["ints", "doubles", "texts", "map", "any", "anys"]) {
            let mut draw = || match sort {
                "ints" => random.several(4, |random| self.value(random, "index")).into(),
                "doubles" | "texts" => {
                    random.several(3, |random| self.value(random, sort.trim_end_matches('s'))).into()
                }
                "map" => {
                    Value::from_iter(random.several(4, |random| (random.pick("a b c é"), self.value(random, "text"))))
                }
                "any" => self.any(random),
                "anys" => random.several(4, |random| self.any(random)).into(),
                _ => self.value(random, sort),
            };
            data[sort] = (0..VARIANTS).map(|_| draw()).collect();
        }
        data
    }

    pub(crate) fn containers(&self, random: &mut Random) -> Value {
        let count = 1 + random.below(3);
        let container = |number| {
            let mut container =
                json!({"name": format!("c{number}"), "image": random.pick("app app:1 example.com/a/b:latest")});
            if !random.one_in(3) {
                container["args"] = random.several(3, |random| self.value(random, "text")).into();
                container["resources"] = json!({"limits": {"memory": random.pick("64Mi 0.5Gi 1e9 100M 1.5")}});
            }
            container
        };
        (0..count).map(container).collect()
    }
}
