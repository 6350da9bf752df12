//! Regular expressions in Go's syntax alone, with Unicode classes. Only an engine that calls this carries the tables.

use std::rc::Rc;

use regex_syntax::hir::{Capture, Hir, HirKind, Repetition};

use super::{Regex, compile_with};

pub fn compile(pattern: &str) -> Result<Rc<Regex>, String> {
    compile_with(pattern, translate)
}

/// `regex-lite` has no tables of Unicode, so its classes and its letters of either case are spelt out.
fn translate(pattern: &str) -> Result<String, String> {
    let translated = witgate_go_regex::translate(pattern).map_err(|error| error.to_string())?;
    let mut flags = translated.split("(?").skip(1).filter_map(|rest| rest.split([':', ')', '<']).next());
    if !translated.contains("\\p") && !translated.contains("\\P") && !flags.any(|flags| flags.contains('i')) {
        return Ok(translated);
    }
    // The crate prints an empty class as an intersection, which `regex-lite` lacks.
    let print = |spelt| grouped(spelt).to_string().replace("[a&&b]", r"[^\x00-\x{10ffff}]");
    // The parser's own message would quote the pattern, which may come from a Secret.
    regex_syntax::parse(&translated).map(print).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        _ => "it cannot be parsed".to_owned(),
    })
}

/// Puts a group around a repetition that is itself repeated. Without one, the crate prints `(?:a+)?` as the lazy `a+?`.
fn grouped(pattern: Hir) -> Hir {
    let group = |inner: Hir| Hir::capture(Capture { index: 1, name: None, sub: Box::new(grouped(inner)) });
    match pattern.into_kind() {
        HirKind::Repetition(outer) => {
            let is_nested = matches!(outer.sub.kind(), HirKind::Repetition(_));
            let sub = Box::new(if is_nested { group(*outer.sub) } else { grouped(*outer.sub) });
            Hir::repetition(Repetition { sub, ..outer })
        }
        HirKind::Capture(capture) => group(*capture.sub),
        HirKind::Concat(parts) => Hir::concat(parts.into_iter().map(grouped).collect()),
        HirKind::Alternation(parts) => Hir::alternation(parts.into_iter().map(grouped).collect()),
        HirKind::Empty => Hir::empty(),
        HirKind::Literal(literal) => Hir::literal(literal.0),
        HirKind::Class(class) => Hir::class(class),
        HirKind::Look(look) => Hir::look(look),
    }
}
