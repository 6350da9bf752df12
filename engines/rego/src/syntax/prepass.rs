//! Rewrites a module into text that regorus's parser reads as OPA reads the original, and maps places back.

use super::{
    ESCAPE, MAX_NESTING, Version,
    tokens::{self, Gap, Kind, Token},
};
use crate::error::{Place, Refusal};

pub(super) const FUTURE_KEYWORDS: [&str; 4] = ["contains", "every", "if", "in"];
const KEYWORDS: [&str; 11] =
    ["as", "default", "else", "false", "import", "not", "null", "package", "some", "true", "with"];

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
    /// Index of the output token that began the current statement.
    statement: usize,
    /// Whether that statement has an infix operator so far.
    infix: bool,
    /// Whether a `|` here would be a union rather than a comprehension's bar.
    past_head: bool,
}

pub(super) fn rewrite(text: &str, file: u32, version: Version) -> Result<Rewritten, Refusal> {
    let tokens = tokens::split(text, file)?;
    let (version, keywords) = keywords_of(&tokens, version);
    let mut out: Vec<Token> = Vec::with_capacity(tokens.len());
    let (mut level, mut outer) = (Level::default(), Vec::new());
    let (mut after_operand, mut after_minus) = (false, false);

    for (index, token) in tokens.iter().enumerate() {
        let mut token = token.clone();
        let offset = token.offset;
        let symbol = |text: &'static str| Token { kind: Kind::Symbol, text: text.into(), gap: Gap::None, offset };
        let continues = after_operand && token.gap != Gap::Line;
        let mut is_keyword = false;
        if token.kind == Kind::Word && out.last().is_none_or(|last| last.text != ".") {
            let word = &*token.text;
            let attached = tokens.get(index + 1).filter(|next| next.gap == Gap::None).map(|next| &*next.text);
            let is_name = match attached {
                Some(".") => true,
                Some("[") => !continues && word != "not" && word != "some",
                Some("(") => !continues && word == "contains",
                _ => false,
            };
            is_keyword = keywords.contains(&word) && !is_name;
            if !is_keyword && (KEYWORDS.contains(&word) || FUTURE_KEYWORDS.contains(&word)) {
                token.text = format!("{ESCAPE}{word}").into();
            }
        }
        // regorus would take `a -1 * 2` for `(a - 1) * 2`.
        if after_minus && token.gap == Gap::None {
            token.gap = Gap::Space;
        }
        let text = if token.kind == Kind::Scalar { "" } else { &*token.text };
        after_minus = after_operand && text == "-";

        if after_operand && !continues && (token.kind != Kind::Symbol || matches!(text, "(" | "[" | "{")) {
            if matches!(text, "(" | "[") && !outer.is_empty() {
                out.push(symbol(";"));
            }
            level = Level { statement: out.len(), infix: false, past_head: true };
        }
        match text {
            "(" | "[" | "{" => {
                outer.push(level);
                level = Level { statement: out.len() + 1, infix: false, past_head: text == "(" };
                if outer.len() > MAX_NESTING {
                    return Place { file, offset }.refuse(super::too_deep());
                }
            }
            ")" | "]" | "}" => level = outer.pop().unwrap_or_default(),
            "|" if level.past_head => level.infix = true,
            ";" | "|" | "not" | "if" if is_keyword || token.kind == Kind::Symbol => {
                level = Level { statement: out.len() + 1, infix: false, past_head: true };
            }
            // regorus takes only a plain term on the left of `=`.
            "=" if level.infix && !outer.is_empty() && level.statement < out.len() => {
                let first = &mut out[level.statement];
                let open =
                    Token { gap: std::mem::replace(&mut first.gap, Gap::None), offset: first.offset, ..symbol("(") };
                out.insert(level.statement, open);
                out.push(symbol(")"));
                level = Level { statement: usize::MAX, infix: false, past_head: true };
            }
            "=" | ":=" => level = Level { statement: usize::MAX, infix: false, past_head: true },
            "+" | "-" | "*" | "/" | "%" | "&" | "==" | "!=" | "<" | "<=" | ">" | ">=" => level.infix |= after_operand,
            "in" => level.infix |= is_keyword,
            _ => {}
        }
        after_operand = match token.kind {
            Kind::Word => !is_keyword || matches!(text, "true" | "false" | "null"),
            Kind::Scalar => true,
            Kind::Symbol => matches!(text, ")" | "]" | "}"),
        };
        out.push(token);
    }
    Ok(join(&out, text.trim_end().len() as u32, version))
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
    let (mut text, mut offsets) = (String::new(), Vec::with_capacity(tokens.len() + 1));
    for token in tokens {
        text.extend(match token.gap {
            Gap::None => None,
            Gap::Space => Some(' '),
            Gap::Line => Some('\n'),
        });
        offsets.push((text.len() as u32, token.offset));
        // JSON's grammar, which the lexer applies to numbers, wants a digit before the point.
        text.extend((token.kind == Kind::Scalar && token.text.starts_with('.')).then_some('0'));
        text.push_str(&token.text);
    }
    offsets.push((text.len() as u32, end));
    Rewritten { text, offsets, version }
}
