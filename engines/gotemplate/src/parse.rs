//! Parses a template, and refuses one that names a function or variable that does not exist.

use std::collections::BTreeMap;

use gotmpl::{
    TemplateError,
    parse::{ListNode, Parser, TextNode},
};
use witgate_engine_kit::{
    Diagnostic, File,
    go::template::{Refusal, check_names, end_trimming_at_comments, stray_end},
};

use crate::functions::Functions;

/// The parser bounds all other nesting, but recurses once for each link of such a chain.
const MAX_ELSE_IFS: usize = 500;

pub(crate) struct Template {
    pub(crate) name: String,
    source: String,
    line_breaks: Vec<usize>,
    pub(crate) body: ListNode,
    pub(crate) definitions: BTreeMap<String, ListNode>,
}

impl Template {
    pub(crate) fn parse(mut file: File, functions: &Functions) -> Result<Self, Diagnostic> {
        let continues_chain = |after: &&str| ["if", "with"].iter().any(|word| after.trim_start().starts_with(word));
        if file.text.split("else").skip(1).filter(continues_chain).count() > MAX_ELSE_IFS {
            let cause = format!("template nesting depth exceeded: the limit is {MAX_ELSE_IFS} uses of `else if`");
            return Err(Diagnostic::new(&file.name, cause));
        }
        file.text = end_trimming_at_comments(file.text).map_err(|cause| Diagnostic::new(&file.name, cause))?;
        let (body, definitions) =
            Parser::new(&file.text, "{{", "}}").and_then(Parser::parse).map_err(|error| match error {
                TemplateError::Parse { line, col, message, .. } | TemplateError::Lex { line, col, message, .. } => {
                    Diagnostic::new(&file.name, message).at(line, col)
                }
                other => Diagnostic::new(&file.name, other),
            })?;
        if let Some(offset) = stray_end(&file.text) {
            let cause = "this `end` or `else` belongs to no `if`, `with`, `range` or `define`";
            return Err(Diagnostic::new(&file.name, cause).at_offset(&file.text, offset));
        }
        let refuse = |(at, cause): Refusal| Diagnostic::new(&file.name, cause).at_offset(&file.text, at.offset);
        for body in definitions.iter().map(|definition| &definition.body).chain([&body]) {
            check_names(body, &|name| functions.check(name)).map_err(refuse)?;
        }
        let mut by_name = BTreeMap::<String, ListNode>::new();
        for definition in definitions {
            match by_name.get(&*definition.name) {
                Some(_) if definition.body.is_empty_tree() => {}
                Some(earlier) if !earlier.is_empty_tree() => {
                    return Err(refuse((definition.pos, format!("template {:?} is defined twice", definition.name))));
                }
                _ => _ = by_name.insert(definition.name.to_string(), definition.body),
            }
        }
        let line_breaks = file.text.match_indices('\n').map(|(offset, _)| offset).collect();
        Ok(Self { name: file.name, source: file.text, line_breaks, body, definitions: by_name })
    }

    /// The parser gives the line on which a text ends, and its offset from before `-}}` trimmed it.
    pub(crate) fn first_line(&self, node: &TextNode) -> usize {
        let rest = self.source.get(node.pos.offset..).unwrap_or("");
        let rest = if node.text.starts_with(char::is_whitespace) { rest } else { rest.trim_start() };
        self.line_breaks.partition_point(|line_break| *line_break < self.source.len() - rest.len()) + 1
    }
}
