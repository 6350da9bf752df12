//! What the crate `gotmpl` lacks to read a template as Go does.

use gotmpl::parse::{Expr, ListNode, Node, Parser, PipeNode, Pos};

use crate::regex::{self, Captures};

/// The offset of the first `end` or `else` that closes nothing. The parser stops there without an error.
pub fn stray_end(source: &str) -> Option<usize> {
    const LAST: &str = "the end of the source";
    let stops_before = |end: usize| {
        let marked = format!("{} {{{{define {LAST:?}}}}}{{{{end}}}}", &source[..end]);
        let parsed = Parser::new(&marked, "{{", "}}").and_then(Parser::parse);
        parsed.is_ok_and(|(_, definitions)| definitions.last().is_none_or(|last| last.name != LAST))
    };
    stops_before(source.len()).then(|| {
        let ends = Vec::from_iter(source.match_indices("}}").map(|(at, text)| at + text.len()));
        let end = ends.get(ends.partition_point(|end| !stops_before(*end))).copied().unwrap_or(source.len());
        source[..end].rfind("{{").unwrap_or_default()
    })
}

/// The parser takes `{{- /* … */}}` to trim the text after it too. An empty comment behind it keeps that text whole.
pub fn end_trimming_at_comments(text: String) -> Result<String, String> {
    const COMMENT_OR_ACTION: &str =
        r#"(?s)\{\{(?:(-\s)?\s*/\*.*?\*/\s*(-)?|(?:"(?:[^"\\]|\\.)*"|`[^`]*`|'(?:[^'\\]|\\.)*'|.)*?)\}\}"#;
    if !text.contains("*/}}") {
        return Ok(text);
    }
    let guard = |action: &Captures| {
        let trims_only_before = action.get(1).is_some() && action.get(2).is_none();
        format!("{}{}", &action[0], if trims_only_before { "{{/**/}}" } else { "" })
    };
    Ok(regex::compile(COMMENT_OR_ACTION)?.replace_all(&text, guard).into_owned())
}

pub type Refusal = (Pos, String);
type CheckFunction<'a> = &'a dyn Fn(&str) -> Result<(), String>;

/// Refuses a function or a variable that does not exist, even where it is never reached. The parser lets both pass.
pub fn check_names(body: &ListNode, check_function: CheckFunction) -> Result<(), Refusal> {
    Names { check_function, variables: vec!["$"] }.list(body)
}

struct Names<'a> {
    check_function: CheckFunction<'a>,
    variables: Vec<&'a str>,
}

impl<'a> Names<'a> {
    fn list(&mut self, list: &'a ListNode) -> Result<(), Refusal> {
        list.nodes.iter().try_for_each(|node| match node {
            Node::List(list) => self.list(list),
            Node::Action(action) => self.pipeline(&action.pipe),
            Node::Template(call) => call.pipe.as_ref().map_or(Ok(()), |pipeline| self.pipeline(pipeline)),
            Node::If(branch) | Node::With(branch) | Node::Range(branch) => {
                let outer = self.variables.len();
                self.pipeline(&branch.pipe)?;
                let declared = self.variables.len();
                for body in std::iter::once(&branch.body).chain(&branch.else_body) {
                    self.list(body)?;
                    self.variables.truncate(declared);
                }
                self.variables.truncate(outer);
                Ok(())
            }
            Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => Ok(()),
        })
    }

    fn pipeline(&mut self, pipeline: &'a PipeNode) -> Result<(), Refusal> {
        pipeline.commands.iter().flat_map(|command| &command.args).try_for_each(|operand| self.operand(operand))?;
        for name in &pipeline.decl {
            if pipeline.is_assign {
                self.variable(pipeline.pos, name)?;
            } else {
                self.variables.push(name);
            }
        }
        Ok(())
    }

    fn operand(&mut self, operand: &'a Expr) -> Result<(), Refusal> {
        match operand {
            Expr::Identifier(at, name) => (self.check_function)(name).map_err(|cause| (*at, cause)),
            Expr::Variable(at, name, _) => self.variable(*at, name),
            Expr::Pipe(_, pipeline) => self.pipeline(pipeline),
            Expr::Chain(_, start, _) => self.operand(start),
            _ => Ok(()),
        }
    }

    fn variable(&self, at: Pos, name: &str) -> Result<(), Refusal> {
        if self.variables.iter().rfind(|known| **known == name).is_some() {
            Ok(())
        } else {
            Err((at, format!("undefined variable {name}")))
        }
    }
}
