//! Parses a template, and refuses one that names a function or variable that does not exist.

use std::collections::BTreeMap;

use gotmpl::{
    TemplateError,
    parse::{Expr, ListNode, Node, Parser, PipeNode, Pos, TextNode},
};
use witgate_engine_kit::{Diagnostic, File, go::template::end_trimming_at_comments};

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
        let refuse = |(at, cause): Refusal| Diagnostic::new(&file.name, cause).at_offset(&file.text, at.offset);
        for body in definitions.iter().map(|definition| &definition.body).chain([&body]) {
            Names { functions, variables: vec!["$"] }.list(body).map_err(refuse)?;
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

type Refusal = (Pos, String);

struct Names<'a> {
    functions: &'a Functions,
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
            Expr::Identifier(at, name) => self.functions.check(name).map_err(|cause| (*at, cause)),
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
