//! Makes cases from nothing, or by damaging sound ones.
//!
//! A list of choices is one string, in which spaces separate them. Among `pieces`, `·` stands for a space.

use serde_json::{Value, json};

use crate::case::{pointers, remove};

/// What any reader of text may trip over.
const AWKWARD_TEXT: &str = "\0 \t \r \r\n \n · \\ \" ' é İ 日 😀 \u{7f} \u{85} \u{a0} \u{2028} \u{feff} \u{fdd0} - 0";
const AWKWARD_NUMBERS: &str = "0 -1 0.5 -0.0 1e300 1e-300 4294967296 -9223372036854775808 18446744073709551615";

pub struct Random(pub fastrand::Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.usize(..bound)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn among<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }

    pub fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        let choices: Vec<_> = choices.split(' ').collect();
        choices[self.below(choices.len())]
    }

    pub fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    /// Up to `most` pieces in a row.
    pub fn soup(&mut self, most: usize, pieces: &str) -> String {
        self.several(most, |random| random.pick(pieces)).concat().replace('·', " ")
    }

    /// One of `samples` with a few edits, each of which cuts, repeats, splices or adds pieces.
    pub fn edited(&mut self, samples: &[impl AsRef<str>], pieces: &str) -> String {
        let mut text = self.among(samples).as_ref().to_owned();
        for _ in 0..=self.below(3) {
            let span = self.span(&text);
            match self.below(12) {
                0..2 => text.replace_range(span, ""),
                2..5 => text.insert_str(span.start, &self.soup(3, pieces)),
                5..7 => text.replace_range(span, &self.soup(2, pieces)),
                7 => text.insert_str(span.start, &self.soup(2, AWKWARD_TEXT)),
                8 if span.len() < 100 => text.insert_str(span.start, &text[span.clone()].repeat(1 << self.below(9))),
                _ => {
                    let other = self.among(samples).as_ref();
                    text.replace_range(span, &other[self.span(other)]);
                }
            }
        }
        text
    }

    /// Mostly short, and mostly of whole words.
    fn span(&mut self, text: &str) -> std::ops::Range<usize> {
        let (start, longest, widens) = (self.below(text.len() + 1), 1 << self.below(6), !self.one_in(4));
        let [start, end] = [start, start + self.below(longest)].map(|at| {
            let before = &text[..text.floor_char_boundary(at)];
            if widens { before.trim_end_matches(char::is_alphanumeric).len() } else { before.len() }
        });
        start..end
    }

    /// Drawn from few keys and scalars, so that lookups and comparisons often succeed.
    pub fn json(&mut self, depth: usize) -> Value {
        match self.below(if depth == 0 { 5 } else { 11 }) {
            0 | 1 => json!(self.below(3)),
            2 | 3 => json!(self.pick("a b c")),
            4 => [json!(true), json!(false), json!(null)][self.below(3)].clone(),
            5..8 => self.several(3, |random| random.json(depth - 1)).into(),
            _ => self.several(4, |random| (random.pick("a b c"), random.json(depth - 1))).into_iter().collect(),
        }
    }

    /// A value whose strings and keys are made of `pieces`, with numbers at their extremes.
    pub fn awkward_json(&mut self, depth: usize, pieces: &str) -> Value {
        let text = |random: &mut Self| match random.below(6) {
            0 => random.soup(3, &format!("{pieces} {AWKWARD_TEXT}")),
            1 | 2 => random.soup(6, pieces),
            _ => random.pick(pieces).replace('·', " "),
        };
        match self.below(if depth == 0 { 6 } else { 11 }) {
            0 => self.json(0),
            1 => self.pick(AWKWARD_NUMBERS).parse().expect("a number"),
            2..6 => text(self).into(),
            6..8 => self.several(3, |random| random.awkward_json(depth - 1, pieces)).into(),
            _ => Value::from_iter(self.several(3, |random| (text(random), random.awkward_json(depth - 1, pieces)))),
        }
    }

    /// One of `samples` with a few parts dropped, edited, added, or replaced by others.
    pub fn damaged(&mut self, samples: &[Value], pieces: &str) -> Value {
        let mut value = self.among(samples).clone();
        for _ in 0..=self.below(3) {
            let pointer = self.among(&pointers(&value)).clone();
            let other = self.among(samples);
            let new = match self.one_in(2) {
                true => other.pointer(self.among::<String>(&pointers(other))).cloned().unwrap_or_default(),
                false => self.awkward_json(2, pieces),
            };
            match (self.below(5), value.pointer_mut(&pointer).expect("a part")) {
                (0, _) => _ = remove(&mut value, &pointer),
                (1..4, Value::String(text)) => *text = self.edited(&[&text], pieces),
                (1..4, Value::Array(items)) => items.push(new),
                (1..4, Value::Object(fields)) => _ = fields.insert(self.pick(pieces).to_owned(), new),
                (_, part) => *part = new,
            }
        }
        value
    }
}
