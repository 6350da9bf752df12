//! Random modules. Most are valid; some have unsafe or redeclared variables, which both sides must refuse.

use witgate_rego::Dialect;

use super::Random;

/// Its rule `out` shows the values of the others, in Rego's notation so that sets differ from arrays.
pub(crate) fn module(random: &mut Random, dialect: Dialect) -> String {
    let mut writer = Writer {
        random,
        v1: dialect == Dialect::V1,
        rules: Vec::new(),
        functions: Vec::new(),
        bound: Vec::new(),
        settled: 0,
        open_everys: 0,
        names: 0,
    };
    let mut text = String::from(if writer.v1 { "package p\n" } else { "package p\nimport future.keywords.every\n" });
    for index in 0..=writer.random.below(3) {
        text += &writer.definition(index);
    }
    let mut shown: Vec<_> = writer.rules.iter().map(|rule| format!("[x | x := {rule}]")).collect();
    for (name, arity) in &writer.functions {
        shown.push(format!("[[k, x] | x := {name}({})]", ["input[k]", "input.a"][..*arity].join(", ")));
    }
    text + &format!("out := sprintf(\"%v\", [[{}]])\n", shown.join(", "))
}

struct Writer<'a> {
    random: &'a mut Random,
    v1: bool,
    rules: Vec<String>,
    functions: Vec<(String, usize)>,
    bound: Vec<String>,
    /// How many of those were bound before the statement at hand. Only they can start a reference.
    settled: usize,
    open_everys: usize,
    names: usize,
}

impl Writer<'_> {
    fn definition(&mut self, index: usize) -> String {
        let name = format!("r{index}");
        let kind = self.random.below(7);
        let arity = 1 + self.random.below(2);
        let is_function = kind < 2;
        let mut text = String::new();
        if kind < 4 && self.random.one_in(4) {
            let parameters = if is_function { format!("({})", ["_", "_"][..arity].join(", ")) } else { String::new() };
            text += &format!("default {name}{parameters} := {}\n", self.scalar());
        }
        for _ in 0..=self.random.below(2) {
            self.bound = Vec::new();
            self.settled = 0;
            let parameters =
                (0..if is_function { arity } else { 0 }).map(|_| self.pattern(1)).collect::<Vec<_>>().join(", ");
            let given = self.bound.clone();
            let body = self.rule_body();
            let term = self.term(1);
            let value = if self.random.one_in(2) { format!(" = {term}") } else { String::new() };
            text += &match kind {
                0 | 1 => format!("{name}({parameters}){value}{body}"),
                2 | 3 => format!("{name}{value}{body}"),
                4 | 5 if self.v1 => format!("{name} contains {term}{body}"),
                4 | 5 => format!("{name}[{term}]{body}"),
                _ => format!("{name}[{}] = {term}{body}", self.term(0)),
            };
            while kind < 4 && self.random.one_in(4) {
                self.bound.clone_from(&given);
                let body = self.rule_body();
                text += &format!(" else = {}{body}", self.term(1));
            }
            text.push('\n');
        }
        // OPA's type checker knows nothing of what comes from `input`, so this opens the rule to any use.
        text += &match kind {
            0 | 1 => format!("{name}({}) = input.z", ["_", "_"][..arity].join(", ")),
            2 | 3 => format!("{name} = input.z"),
            4 | 5 if self.v1 => format!("{name} contains input.z"),
            4 | 5 => format!("{name}[input.z]"),
            _ => format!("{name}[input.z] = input.z"),
        }
        .repeat(usize::from(!self.random.one_in(4)));
        text.push('\n');
        if is_function {
            self.functions.push((name, arity))
        } else {
            self.rules.push(name)
        }
        text
    }

    fn rule_body(&mut self) -> String {
        format!("{} {{ {} }}", if self.v1 { " if" } else { "" }, self.body(2))
    }

    fn body(&mut self, depth: usize) -> String {
        let mut statements: Vec<_> = (0..=self.random.below(depth + 1)).map(|_| self.statement(depth)).collect();
        self.settled = self.bound.len();
        // OPA's safety check errs both ways around `every`, and inside it.
        if self.random.one_in(5) && self.open_everys == 0 && !statements.concat().contains("every") {
            self.random.0.shuffle(&mut statements);
        }
        statements.join(if self.random.one_in(2) { "; " } else { "\n  " })
    }

    /// Whatever `write` binds ends with it.
    fn enclosed(&mut self, write: impl FnOnce(&mut Self) -> String) -> String {
        let before = self.bound.clone();
        let settled = self.settled;
        if !self.random.one_in(4) {
            self.bound.truncate(settled);
        }
        let text = write(self);
        self.bound = before;
        self.settled = settled;
        text
    }

    fn fresh(&mut self) -> String {
        self.names += 1;
        let reused = self.bound.first().filter(|_| self.settled > 0 && self.random.one_in(20));
        let name = reused.cloned().unwrap_or_else(|| format!("v{}", self.names));
        self.bound.push(name.clone());
        name
    }

    fn pattern(&mut self, depth: usize) -> String {
        match self.random.below(if depth == 0 { 9 } else { 12 }) {
            0 => "_".to_owned(),
            9 => format!("[{}, {}]", self.pattern(0), self.pattern(0)),
            10 => format!("{{\"{}\": {}}}", self.random.pick("a b"), self.pattern(0)),
            11 => format!("[{}]", self.pattern(0)),
            _ => self.fresh(),
        }
    }

    /// Mostly one that OPA's type checker lets pass.
    fn pattern_for(&mut self, value: &str) -> String {
        let may_fit = value.starts_with(['r', 'v']) || (value.starts_with('[') && self.open_everys == 0);
        let depth = usize::from(value.starts_with('i') || (may_fit && self.random.one_in(4)));
        self.pattern(depth)
    }

    fn statement(&mut self, depth: usize) -> String {
        let inner = depth.saturating_sub(1);
        self.settled = self.bound.len();
        let text = match self.random.below(14) {
            0..3 => {
                let value = self.term(depth);
                format!("{} := {value}", self.pattern_for(&value))
            }
            3 | 4 => {
                let value = self.term(depth);
                let pattern = self.pattern_for(&value);
                if self.random.one_in(2) { format!("{pattern} = {value}") } else { format!("{value} = {pattern}") }
            }
            5 => {
                let collection = self.reference(inner);
                let key = if self.random.one_in(2) { self.fresh() + ", " } else { String::new() };
                return format!("some {key}{} in {collection}", self.pattern(1));
            }
            6 if depth > 0 => {
                let domain = self.term(0);
                self.enclosed(|this| {
                    let names = if this.random.one_in(2) { this.fresh() } else { this.fresh() + ", " + &this.fresh() };
                    this.open_everys += 1;
                    let body = this.body(inner);
                    this.open_everys -= 1;
                    format!("every {names} in {domain} {{ count([{names}]) > 0; {body} }}")
                })
            }
            7..10 => self.enclosed(|this| this.negation(inner)),
            10 => format!("{}, {})", self.call(inner).strip_suffix(')').unwrap_or_default(), self.pattern(0)),
            _ => self.condition(inner),
        };
        match self.random.below(24) {
            0 => format!("{text} with input.{} as {}", self.random.pick("a b a.b"), self.scalar()),
            1 => format!("{text} with input as input.{}", self.random.pick("a b")),
            _ => text,
        }
    }

    fn negation(&mut self, depth: usize) -> String {
        loop {
            let before = self.bound.len();
            let condition = self.condition(depth);
            let is_unsafe = self.bound.split_off(before).len() + condition.matches('_').count() > 0;
            // OPA overlooks an unsafe variable that stands next to a comprehension.
            if !(is_unsafe && condition.contains(" | ")) {
                return format!("not {condition}");
            }
        }
    }

    fn condition(&mut self, depth: usize) -> String {
        match self.random.below(5) {
            0 => self.reference(depth),
            1 => self.call(depth),
            _ => {
                let mut sides = [self.term(depth), self.reference(depth)];
                self.random.0.shuffle(&mut sides);
                sides.join(&format!(" {} ", self.random.pick("== == = != != < >= in")))
            }
        }
    }

    fn scalar(&mut self) -> String {
        self.random.pick(r#"0 1 2 "a" "b" `c` true false null"#).to_owned()
    }

    fn reference(&mut self, depth: usize) -> String {
        let names: Vec<_> = self.bound.iter().take(self.settled).chain(&self.rules).collect();
        let mut text = match names.len() {
            count if count > 0 && !self.random.one_in(3) => names[self.random.below(count)].clone(),
            _ => format!("input{}", self.random.pick(".a .a .b .b .c .d ")),
        };
        while self.random.one_in(3) {
            text += &match self.random.below(8) {
                0 | 1 => format!("[{}]", self.pattern(depth.min(1))),
                2 if depth > 0 => format!("[{}]", self.term(depth - 1)),
                _ => self.random.pick(r#".a .b ["c"] [0] [1]"#).to_owned(),
            };
        }
        text
    }

    fn call(&mut self, depth: usize) -> String {
        let (name, arity) = match self.functions.len() {
            count if count > 0 && !self.random.one_in(3) => self.functions[self.random.below(count)].clone(),
            _ if self.random.one_in(3) => (self.random.pick("array.concat startswith object.union").to_owned(), 2),
            _ => (self.random.pick("count is_string is_array sort type_name json.marshal max").to_owned(), 1),
        };
        let mut argument = |_| if self.random.one_in(4) { self.term(depth) } else { self.reference(depth) };
        format!("{name}({})", (0..arity).map(&mut argument).collect::<Vec<_>>().join(", "))
    }

    fn term(&mut self, depth: usize) -> String {
        let inner = depth.saturating_sub(1);
        match self.random.below(if depth == 0 { 8 } else { 18 }) {
            0 => self.scalar(),
            1..8 => self.reference(depth),
            8 => format!("[{}, {}]", self.term(inner), self.term(inner)),
            9 => format!("{{{}, {}}}", self.term(inner), self.term(inner)),
            10 => format!("{{\"{}\": {}}}", self.random.pick("a b"), self.term(inner)),
            11 | 12 => self.call(inner),
            13 => {
                let a = self.reference(inner);
                let b = self.reference(inner);
                format!("({a}{}{b})", self.random.pick("+ - * == != < & | +1- -1*"))
            }
            14 if self.v1 && self.settled.min(self.bound.len()) > 0 => {
                format!("$\"<{{{}{}}}>\"", self.bound[0], self.random.pick(" .a"))
            }
            _ => self.enclosed(|this| {
                let body = this.body(inner);
                match this.random.below(5) {
                    0 | 1 => format!("[{} | {body}]", this.term(0)),
                    2 | 3 => format!("{{{} | {body}}}", this.term(0)),
                    _ => format!("{{{}: {} | {body}}}", this.term(0), this.term(0)),
                }
            }),
        }
    }
}
