//! Rewrites a module into text that regorus's parser reads as OPA reads the original, and maps places back.

use super::{
    ESCAPE, GROUP, MAX_NESTING, Version,
    tokens::{self, Gap, Kind, Token},
};
use crate::error::{Place, Refusal};

pub(crate) const FUTURE_KEYWORDS: [&str; 4] = ["contains", "every", "if", "in"];
const KEYWORDS: [&str; 11] =
    ["as", "default", "else", "false", "import", "not", "null", "package", "some", "true", "with"];

/// A line is broken past this many bytes. regorus copies it for each reading that it tries and drops, and panics when
/// that happens past column 65,535.
const LONG_LINE: usize = 1_000;

pub(super) struct Rewritten {
    pub(super) text: String,
    /// Where each token starts in `text`, and in the original.
    pub(super) offsets: Vec<(u32, u32)>,
    /// The version asked for, or v1 if the module imports `rego.v1`.
    pub(super) version: Version,
}

/// One open bracket.
#[derive(Default)]
struct Level {
    /// Index of its `(` in the output, if that groups rather than calls.
    group: Option<usize>,
    /// Index of the token that began the current statement, until that has its `=`.
    statement: Option<usize>,
    /// Whether that statement has an infix operator so far.
    infix: bool,
    /// Whether a `|` here would be a union rather than a comprehension's bar.
    past_head: bool,
    is_comprehension: bool,
    has_union: bool,
    /// Minus signs that wait for the end of their term.
    negations: usize,
}

#[derive(Default)]
struct Rewriter<'a> {
    out: Vec<Token<'a>>,
    level: Level,
    outer: Vec<Level>,
    /// Whether the last token can end an operand.
    after_operand: bool,
    /// Where the token at hand starts in the original.
    offset: u32,
}

pub(super) fn rewrite(text: &str, file: u32, version: Version) -> Result<Rewritten, Refusal> {
    let tokens = tokens::split(text, file)?;
    let (version, keywords) = keywords_of(&tokens, version);
    let mut rewriter = Rewriter::default();
    for (index, token) in tokens.iter().enumerate() {
        let attached = tokens.get(index + 1).filter(|next| next.gap == Gap::None);
        rewriter.token(token.clone(), attached, &keywords);
        if rewriter.outer.len() > MAX_NESTING {
            return Place { file, offset: token.offset }.refuse(super::too_deep());
        }
    }
    Ok(join(&rewriter.out, text.trim_end().len() as u32, version))
}

impl<'a> Rewriter<'a> {
    fn add(&mut self, text: &'static str) {
        self.out.push(Token { kind: Kind::Symbol, text: text.into(), gap: Gap::None, offset: self.offset });
    }

    fn start_statement(&mut self, index: usize) {
        self.level.statement = Some(index);
        self.level.infix = false;
        self.level.past_head = true;
    }

    /// `attached` is the next token, if nothing separates the two.
    fn token(&mut self, mut token: Token<'a>, attached: Option<&Token>, keywords: &[&str]) {
        self.offset = token.offset;
        let next = attached.map_or("", |next| &next.text);
        let is_keyword = token.kind == Kind::Word && self.escape_unless_keyword(&mut token, next, keywords);
        let text = if token.kind == Kind::Scalar { "".into() } else { token.text.clone() };
        let opens = matches!(&*text, "(" | "[" | "{");

        // regorus would read a bracket that starts a line as going on with the line before.
        if self.after_operand && token.gap == Gap::Line && (token.kind != Kind::Symbol || opens) {
            if opens && !self.outer.is_empty() {
                // A brace may be the body of an `every`.
                self.add(if text == "{" { "" } else { ";" });
                self.after_operand = false;
            }
            self.start_statement(self.out.len());
        }
        match &*text {
            _ if opens => self.open(&text),
            ")" | "]" | "}" => self.close(&text, next),
            "|" if self.level.past_head || self.level.infix => (self.level.infix, self.level.has_union) = (true, true),
            "|" | ";" | "not" | "if" if is_keyword || token.kind == Kind::Symbol => {
                self.level.is_comprehension |= text == "|";
                self.start_statement(self.out.len() + 1);
            }
            "," => self.level.past_head = true,
            ":" => self.level.infix = false,
            "=" | ":=" => self.end_left_side(),
            // regorus would take `a -1 * 2` for `(a - 1) * 2`, and `-a + b` for `-(a + b)`.
            "-" if self.after_operand => (token.text, self.level.infix) = ("- ".into(), true),
            "-" if !attached.is_some_and(|next| next.kind == Kind::Scalar && !next.text.starts_with('"')) => {
                token.text = "(0 - ".into();
                self.level.negations += 1;
            }
            "+" | "*" | "/" | "%" | "&" | "==" | "!=" | "<" | "<=" | ">" | ">=" => self.level.infix = true,
            "in" => self.level.infix |= is_keyword,
            _ => {}
        }
        self.after_operand = match token.kind {
            Kind::Word => !is_keyword || matches!(&*text, "true" | "false" | "null"),
            Kind::Scalar => true,
            Kind::Symbol => matches!(&*text, ")" | "]" | "}"),
        };
        self.out.push(token);
        if self.after_operand && !matches!(next, "." | "[" | "(") {
            (0..std::mem::take(&mut self.level.negations)).for_each(|_| self.add(")"));
        }
    }

    /// Says whether the word is a keyword here. One that only looks like it is escaped.
    fn escape_unless_keyword(&self, token: &mut Token, next: &str, keywords: &[&str]) -> bool {
        if self.out.last().is_some_and(|last| last.text == ".") {
            return false;
        }
        let word = &*token.text;
        let continues = self.after_operand && token.gap != Gap::Line;
        let is_name = match next {
            "." => true,
            "[" => !continues && word != "not" && word != "some",
            "(" => !continues && word == "contains",
            _ => false,
        };
        let is_keyword = keywords.contains(&word) && !is_name;
        if !is_keyword && (KEYWORDS.contains(&word) || FUTURE_KEYWORDS.contains(&word)) {
            token.text = format!("{ESCAPE}{word}").into();
        }
        is_keyword
    }

    fn open(&mut self, bracket: &str) {
        // After an operand it starts arguments, an index or a body, and so no comprehension.
        let inner = Level {
            group: (bracket == "(" && !self.after_operand).then_some(self.out.len()),
            statement: Some(self.out.len() + 1),
            past_head: bracket == "(" || self.after_operand,
            ..Level::default()
        };
        self.outer.push(std::mem::replace(&mut self.level, inner));
    }

    fn close(&mut self, bracket: &str, next: &str) {
        let level = std::mem::replace(&mut self.level, self.outer.pop().unwrap_or_default());
        // regorus takes `[a | b | c]` for an array of one union.
        if level.is_comprehension && level.has_union && self.after_operand && bracket != ")" {
            self.add("; true");
        }
        // It follows a reference from a call, but not from parentheses.
        if let (Some(index), "." | "[") = (level.group, next) {
            self.out[index].text = format!(" {GROUP}(").into();
        }
    }

    /// regorus takes only a plain term on the left of `=`.
    fn end_left_side(&mut self) {
        let start = self.level.statement.take().filter(|_| self.level.infix && !self.outer.is_empty());
        if let Some(first) = start.and_then(|start| self.out.get_mut(start)) {
            first.text = format!("({}", first.text).into();
            self.add(")");
        }
        self.level.past_head = true;
    }
}

fn keywords_of(tokens: &[Token], mut version: Version) -> (Version, Vec<&'static str>) {
    let mut keywords = KEYWORDS.to_vec();
    for (index, _) in tokens.iter().enumerate().filter(|(_, token)| token.text == "import") {
        let path = tokens[index + 1..].iter().enumerate().take_while(|(at, token)| *at == 0 || token.gap == Gap::None);
        let words = path.filter(|(_, token)| token.kind != Kind::Symbol).map(|(_, token)| token.text.trim_matches('"'));
        match words.take(3).collect::<Vec<_>>()[..] {
            ["rego", "v1"] => version = Version::V1,
            ["future", "keywords"] => keywords.extend(FUTURE_KEYWORDS),
            ["future", "keywords", "every"] => keywords.extend(["every", "in"]),
            ["future", "keywords", word] => keywords.extend(FUTURE_KEYWORDS.iter().find(|known| **known == word)),
            _ => {}
        }
    }
    if version != Version::V0 {
        keywords.extend(FUTURE_KEYWORDS);
    }
    keywords.sort_unstable();
    keywords.dedup();
    (version, keywords)
}

fn join(tokens: &[Token], end: u32, version: Version) -> Rewritten {
    let mut text = String::new();
    let mut offsets = Vec::with_capacity(tokens.len() + 1);
    let mut line_start = 0;
    let mut last = "";
    for token in tokens {
        let may_break =
            matches!(last, "," | ";" | "{" | "[" | "(") || matches!(&*token.text, "," | ":" | "}" | "]" | ")");
        if token.gap == Gap::Line || may_break && text.len() - line_start > LONG_LINE {
            text.push('\n');
            line_start = text.len();
        } else if token.gap == Gap::Space {
            text.push(' ');
        }
        last = &token.text;
        offsets.push((text.len() as u32, token.offset));
        text.push_str(&token.text);
    }
    offsets.push((text.len() as u32, end));
    Rewritten { text, offsets, version }
}
