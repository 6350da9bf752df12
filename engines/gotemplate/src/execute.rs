//! Runs a parsed template.

use std::ops::ControlFlow::{self, Break, Continue};

use gotmpl::parse::{BranchNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos, SmolStr};
use witgate_engine_kit::{Found, ImageQuery, Lookups, PENDING, Query};

use crate::{
    Failure,
    functions::{Arguments, Functions},
    output::Output,
    parse::Template,
    text::Text,
    value::{Entries, Value},
};

/// Levels of blocks and of calls to templates, which the stack must hold.
const MAX_DEPTH: usize = 200;

pub(crate) fn run(
    template: &Template,
    functions: &Functions,
    lookups: &Lookups<crate::Objects>,
    copies_kept: bool,
    dot: &Value,
) -> Result<Output, Failure> {
    let variables = vec![("$", dot.clone())];
    let mut run = Run {
        template,
        functions,
        lookups,
        copies_kept,
        output: Output::default(),
        variables,
        depth: 0,
        is_gathering: false,
    };
    run.list(&template.body, dot).map(|_| run.output)
}

struct Run<'a> {
    template: &'a Template,
    functions: &'a Functions,
    lookups: &'a Lookups<crate::Objects>,
    /// Whether a lookup gives a copy of a kept answer, which the template can change.
    copies_kept: bool,
    output: Output,
    /// The innermost is last.
    variables: Vec<(&'a str, Value)>,
    depth: usize,
    /// Whether it has passed an unanswered lookup, and goes on only to find the others.
    is_gathering: bool,
}

/// What ends one iteration of a `range` early.
enum Jump {
    Break,
    Continue,
}

type Flow = Result<ControlFlow<Jump>, Failure>;

impl<'a> Run<'a> {
    fn list(&mut self, list: &'a ListNode, dot: &Value) -> Flow {
        if self.depth == MAX_DEPTH {
            return Err((
                list.pos.line,
                format!("templates and blocks are nested deeper than the limit of {MAX_DEPTH} levels"),
            ));
        }
        self.depth += 1;
        let mut flow = Continue(());
        for node in &list.nodes {
            flow = self.node(node, dot)?;
            if flow.is_break() {
                break;
            }
        }
        self.depth -= 1;
        Ok(flow)
    }

    fn node(&mut self, node: &'a Node, dot: &Value) -> Flow {
        match node {
            Node::Text(text) => self.output.write_source(&text.text, self.template.first_line(text)),
            Node::Action(action) => {
                let value = self.pipeline(&action.pipe, dot)?;
                if action.pipe.decl.is_empty() {
                    self.output.print(&value, action.pos.line, trailing_indent(&action.pipe));
                }
            }
            Node::List(list) => return self.list(list, dot),
            Node::If(branch) => return self.scoped(|run| run.branch(branch, dot, false)),
            Node::With(branch) => return self.scoped(|run| run.branch(branch, dot, true)),
            Node::Range(branch) => return self.scoped(|run| run.range(branch, dot)),
            Node::Template(call) => {
                // Without an argument, a template's dot is nil.
                let dot = call.pipe.as_ref().map(|pipeline| self.pipeline(pipeline, dot)).transpose()?;
                self.call_template(call.pos, &call.name, &dot.unwrap_or_default())?;
            }
            Node::Define(_) => {}
            Node::Break(_) => return Ok(Break(Jump::Break)),
            Node::Continue(_) => return Ok(Break(Jump::Continue)),
        }
        Ok(Continue(()))
    }

    fn scoped(&mut self, body: impl FnOnce(&mut Self) -> Flow) -> Flow {
        let outer = self.variables.len();
        let flow = body(self);
        self.variables.truncate(outer);
        flow
    }

    fn branch(&mut self, branch: &'a BranchNode, dot: &Value, sets_dot: bool) -> Flow {
        let value = self.pipeline(&branch.pipe, dot)?;
        if value.is_true() && !self.is_pending(&value) {
            self.list(&branch.body, if sets_dot { &value } else { dot })
        } else {
            self.otherwise(branch, dot)
        }
    }

    fn otherwise(&mut self, branch: &'a BranchNode, dot: &Value) -> Flow {
        branch.else_body.as_ref().map_or(Ok(Continue(())), |body| self.list(body, dot))
    }

    fn range(&mut self, branch: &'a BranchNode, dot: &Value) -> Flow {
        let range = self.pipeline(&branch.pipe, dot)?;
        let iterations: Box<dyn Iterator<Item = (Value, Value)>> = match &range {
            Value::List(items) => Box::new((0..).map(Value::Int).zip(items.iter().cloned())),
            Value::Map(map) => {
                Box::new(map.entries.borrow().clone().into_iter().map(|(key, value)| (key.into(), value)))
            }
            Value::Int(count) if branch.pipe.decl.len() < 2 => Box::new((0..*count).map(|at| (Value::Nil, at.into()))),
            Value::Nil => Box::new(std::iter::empty()),
            _ if self.is_pending(&range) => Box::new(std::iter::empty()),
            other => return Err((branch.pos.line, format!("range can't iterate over a {}", other.kind()))),
        };
        let mut iterations = iterations.peekable();
        if iterations.peek().is_none() {
            return self.otherwise(branch, dot);
        }
        for (key, item) in iterations {
            for (name, value) in branch.pipe.decl.iter().rev().zip([item.clone(), key]) {
                self.assign(name, value);
            }
            if let Break(Jump::Break) = self.scoped(|run| run.list(&branch.body, &item))? {
                break;
            }
        }
        Ok(Continue(()))
    }

    fn call_template(&mut self, at: Pos, name: &str, dot: &Value) -> Result<(), Failure> {
        let body =
            self.template.definitions.get(name).ok_or_else(|| (at.line, format!("no template {name:?} is defined")))?;
        self.scoped(|run| {
            run.variables.push(("$", dot.clone()));
            run.list(body, dot)
        })
        .map(drop)
    }

    /// Every variable was checked at load, so the innermost one of its name is the one meant.
    fn variable(&mut self, name: &str) -> Option<&mut Value> {
        self.variables.iter_mut().rfind(|(known, _)| *known == name).map(|(_, value)| value)
    }

    fn assign(&mut self, name: &str, value: Value) {
        if let Some(variable) = self.variable(name) {
            *variable = value;
        }
    }

    fn pipeline(&mut self, pipeline: &'a PipeNode, dot: &Value) -> Result<Value, Failure> {
        let value =
            pipeline.commands.iter().try_fold(None, |piped, command| self.command(command, dot, piped).map(Some))?;
        let value = value.unwrap_or_default();
        for name in &pipeline.decl {
            if pipeline.is_assign {
                self.assign(name, value.clone());
            } else {
                self.variables.push((name, value.clone()));
            }
        }
        Ok(value)
    }

    fn command(&mut self, command: &'a CommandNode, dot: &Value, piped: Option<Value>) -> Result<Value, Failure> {
        match &command.args[..] {
            [Expr::Identifier(at, name), operands @ ..] => self.call(*at, name, operands, dot, piped),
            [Expr::Nil(at)] => Err((at.line, "nil is not a command".to_owned())),
            [operand] if piped.is_none() => self.operand(operand, dot),
            _ => Err((command.pos.line, "can't give an argument to what is not a function".to_owned())),
        }
    }

    fn operand(&mut self, operand: &'a Expr, dot: &Value) -> Result<Value, Failure> {
        let select = |at: &Pos, start: Value, fields: &[SmolStr]| {
            fields.iter().try_fold(start, |value, name| value.field(name)).map_err(|cause| (at.line, cause))
        };
        let value = match operand {
            Expr::Dot(_) => Ok(dot.clone()),
            Expr::Field(at, fields) => select(at, dot.clone(), fields),
            Expr::Variable(at, name, fields) => select(at, self.variable(name).cloned().unwrap_or_default(), fields),
            Expr::Chain(at, start, fields) => select(at, self.operand(start, dot)?, fields),
            Expr::Identifier(at, name) => self.call(*at, name, &[], dot, None),
            Expr::Pipe(_, pipeline) => self.pipeline(pipeline, dot),
            Expr::String(_, text) => Ok(Value::String(Text::literal(text))),
            Expr::Number(_, Number::Int(value)) => Ok(Value::Int(*value)),
            Expr::Number(_, Number::Float(value)) => Ok(Value::Float(*value)),
            Expr::Number(at, Number::Uint(value)) => Err((at.line, format!("{value} overflows int"))),
            Expr::Bool(_, value) => Ok(Value::Bool(*value)),
            Expr::Nil(_) => Ok(Value::Nil),
        };
        self.or_pending(value)
    }

    fn is_pending(&self, value: &Value) -> bool {
        self.is_gathering && matches!(value, Value::String(text) if text.contains(PENDING))
    }

    /// While queries are gathered, an error may be for want of an answer. If it is real, a later round meets it again.
    fn or_pending(&self, value: Result<Value, Failure>) -> Result<Value, Failure> {
        value.or_else(
            |failure| if self.is_gathering && !changes_kept(&failure) { Ok(PENDING.into()) } else { Err(failure) },
        )
    }

    fn call(
        &mut self,
        at: Pos,
        name: &str,
        operands: &'a [Expr],
        dot: &Value,
        piped: Option<Value>,
    ) -> Result<Value, Failure> {
        let mut values = Vec::with_capacity(operands.len() + 1);
        for operand in operands {
            let value = self.operand(operand, dot)?;
            let decides = if value.is_true() { "or" } else { "and" };
            if name == decides || (name == "and" && self.is_pending(&value)) {
                return Ok(value);
            }
            values.push(value);
        }
        values.extend(piped);
        let failed = |cause| (at.line, format!("{name}: {cause}"));
        let value = match name {
            // A dictionary keeps its other keys.
            _ if name != "set" && values.iter().any(|value| self.is_pending(value)) => Ok(PENDING.into()),
            "and" | "or" => values.pop().ok_or_else(|| failed("too few arguments".to_owned())),
            "lookup" => self.lookup(&values).map_err(failed),
            "lookupImage" => self.lookup_image(ImageQuery::Image, &values).map_err(failed),
            "lookupSignatures" => self.lookup_image(ImageQuery::Signatures, &values).map_err(failed),
            "include" => match &values[..] {
                [Value::String(name), dot] => self.include(at, name, dot),
                _ => Err(failed("expected a template's name and its argument".to_owned())),
            },
            _ => self.functions.call(name, &values).map_err(failed),
        };
        self.or_pending(value)
    }

    fn include(&mut self, at: Pos, name: &str, dot: &Value) -> Result<Value, Failure> {
        let outer = std::mem::take(&mut self.output);
        self.call_template(at, name, dot)?;
        Ok(Value::String(std::mem::replace(&mut self.output, outer).into_text()))
    }

    /// The object or an empty map, or without a name a map with `items`.
    fn lookup(&mut self, values: &[Value]) -> Result<Value, String> {
        let mut arguments = Arguments(values);
        let [api_version, kind, namespace, name]: [&str; 4] =
            [arguments.next()?, arguments.next()?, arguments.next()?, arguments.next()?];
        arguments.end()?;
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let query = Query {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            namespace: given(namespace),
            name: given(name),
            label_selector: None,
        };
        let items = self.find(query)?;
        if let (Value::List(objects), false) = (&items, name.is_empty()) {
            return Ok(objects.first().cloned().unwrap_or_else(|| Entries::new().into()));
        }
        let list = [("apiVersion", api_version.into()), ("kind", format!("{kind}List").into()), ("items", items)];
        Ok(Entries::from(list.map(|(key, value)| (key.to_owned(), value))).into())
    }

    fn lookup_image(&mut self, query: ImageQuery, values: &[Value]) -> Result<Value, String> {
        let [argument] = values else { return Err("expected a reference, or a dict with one as `image`".to_owned()) };
        let Value::List(objects) = self.find(query.with(argument.to_json()?.to_string()))? else {
            return Ok(Value::Nil);
        };
        Ok(objects.first().cloned().unwrap_or_default())
    }

    /// A list.
    fn find(&mut self, query: Query) -> Result<Value, String> {
        let found = self.lookups.find(query);
        if found.is_err() {
            self.is_gathering = self.lookups.is_gathering();
        }
        Ok(match found.map_err(|unanswered| unanswered.to_string())? {
            Found::Json(json) => Value::from_objects(json, false)?,
            Found::Kept(objects) if self.copies_kept => objects.clone()?.0.deep_copy(),
            Found::Kept(objects) => objects.clone()?.0,
        })
    }
}

pub(crate) fn changes_kept((_, cause): &Failure) -> bool {
    cause.ends_with(crate::value::KEPT)
}

/// The name of the function that ends a pipeline, if that indents.
fn trailing_indent(pipeline: &PipeNode) -> Option<&'static str> {
    let Expr::Identifier(_, name) = pipeline.commands.last()?.args.first()? else { return None };
    ["indent", "nindent"].into_iter().find(|function| name == function)
}
