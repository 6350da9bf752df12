//! Source text into regorus's AST.
//!
//! regorus parses rule heads, statements and expressions. How they make up a module (imports, chained bodies, `else`,
//! and what each version of Rego requires) is decided here, as OPA does it.

pub(crate) mod outline;
mod prepass;
mod tokens;

use std::num::{NonZeroU32, NonZeroUsize};

pub(crate) use prepass::FUTURE_KEYWORDS;
use regorus::unstable::{Expr, ExprRef, Literal, LiteralStmt, Parser, Ref, Rule as ParsedRule, RuleHead, Source, Span};

use crate::error::{Place, Refusal};

/// How deeply brackets and expressions may nest. regorus has the same limit.
const MAX_NESTING: usize = 32;
/// Put before a keyword that is used as a name.
const ESCAPE: &str = "__witgate_name_";
/// The function that a template string calls.
pub(crate) const TEMPLATE: &str = "__witgate_template";
/// The function that stands for parentheses at the start of a reference.
pub(crate) const GROUP: &str = "__witgate_group";
const PART: &str = "__witgate_part";

fn too_deep() -> String {
    format!("this nests deeper than the limit of {MAX_NESTING} levels")
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    V0,
    V1,
    /// v0 with v1's keywords.
    Mixed,
}

pub(crate) struct Module {
    pub(crate) package: ExprRef,
    pub(crate) imports: Vec<Import>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) version: Version,
    pub(crate) map: SourceMap,
}

pub(crate) struct Import {
    pub(crate) path: ExprRef,
    pub(crate) alias: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Rule {
    pub(crate) name: ExprRef,
    pub(crate) parameters: Vec<ExprRef>,
    /// Whether its values are members of a set.
    pub(crate) contains: bool,
    pub(crate) default: bool,
    /// The first body, then each `else`.
    pub(crate) branches: Vec<Branch>,
    /// For a test that repeats an earlier one's name: which part of the name to replace, and with what.
    pub(crate) renamed: Option<(usize, String)>,
}

#[derive(Clone)]
pub(crate) struct Branch {
    /// `true` if absent.
    pub(crate) value: Option<ExprRef>,
    pub(crate) body: std::rc::Rc<[LiteralStmt]>,
    /// Where its `else` is, or the brace of a body that is chained to another.
    pub(crate) opening: Option<Place>,
}

/// Leads from the parser's text back to the user's.
pub(crate) struct SourceMap {
    file: u32,
    offsets: Vec<(u32, u32)>,
}

impl SourceMap {
    pub(crate) fn place(&self, span: &Span) -> Place {
        self.place_of(span.start)
    }

    fn place_of(&self, rewritten: u32) -> Place {
        let after = self.offsets.partition_point(|&(start, _)| start <= rewritten);
        Place { file: self.file, offset: self.offsets.get(after.saturating_sub(1)).map_or(0, |&(_, offset)| offset) }
    }
}

/// An identifier as the user wrote it.
pub(crate) fn name(span: &Span) -> &str {
    span.text().strip_prefix(ESCAPE).unwrap_or(span.text())
}

pub(crate) fn parse(text: &str, file: u32, version: Version) -> Result<Module, Refusal> {
    let rewritten = prepass::rewrite(text, file, version)?;
    let map = SourceMap { file, offsets: rewritten.offsets };
    let source = Source::from_contents_with_limits(String::new(), rewritten.text, NonZeroUsize::MAX, NonZeroUsize::MAX)
        .or_else(|error| map.place_of(0).refuse(error.to_string()))?;
    let refusal = |error: Failure| refusal(&error.to_string(), &source, &map);
    let parser = Parser::new(&source).map_err(|e| refusal(e.into()))?;
    let mut reader = Reader { parser, version: rewritten.version, text: source.contents(), map: &map };
    let (package, imports, rules) = reader.module().map_err(refusal)?;
    Ok(Module { package, imports, rules, version: rewritten.version, map })
}

/// regorus gives a place only as part of its message: `--> FILE:LINE:COLUMN`, an excerpt, then `error: CAUSE`.
fn refusal(report: &str, source: &Source, map: &SourceMap) -> Refusal {
    let position = report.split_once("--> :").and_then(|(_, rest)| rest.lines().next()).or(report.strip_prefix(':'));
    let mut numbers = position.unwrap_or("").split([':', ' ']).map(|number| number.parse::<usize>().unwrap_or(1));
    let line = numbers.next().unwrap_or(1);
    let column = numbers.next().unwrap_or(1);
    let before: usize = source.contents().split_inclusive('\n').take(line.saturating_sub(1)).map(str::len).sum();
    let cause = report.rsplit_once("error: ").map_or(report, |(_, cause)| cause);
    let message = match cause.lines().next().unwrap_or(cause) {
        cause if cause.contains("too deep") || cause.contains("depth") => too_deep(),
        cause if cause.contains("out of range") => "a number literal beyond 1.8e308 is not supported".to_owned(),
        cause => format!("syntax error: {}", cause.replace(ESCAPE, "")),
    };
    Refusal { place: map.place_of((before + column.saturating_sub(1)) as u32), message }
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

struct Reader<'a> {
    parser: Parser<'a>,
    version: Version,
    text: &'a str,
    map: &'a SourceMap,
}

impl Reader<'_> {
    /// The place of the current token, which must not be a string. Its text is a part of the module's.
    fn place(&self) -> Place {
        self.map.place_of(self.parser.token_text().as_ptr().addr().wrapping_sub(self.text.as_ptr().addr()) as u32)
    }

    fn at(&self, text: &str) -> bool {
        self.parser.token_text() == text
    }

    fn eat(&mut self, text: &str) -> Result<bool, Failure> {
        let found = self.at(text);
        if found {
            self.parser.next_token()?;
        }
        Ok(found)
    }

    /// An error at the current token. The parser shows its position only by failing there.
    fn fail<T>(&mut self, message: &str) -> Result<T, Failure> {
        let report = self.parser.parse_future_keyword("\0", false, "").err().map(|error| error.to_string());
        Err(format!("{}\nerror: {message}", report.unwrap_or_default()).into())
    }

    fn at_end(&self) -> bool {
        // A string's token text is empty too, but a string is an expression.
        self.at("") && self.parser.clone().parse_expr().is_err()
    }

    fn module(&mut self) -> Result<(ExprRef, Vec<Import>, Vec<Rule>), Failure> {
        self.parser.set_max_col(NonZeroU32::MAX);
        for keyword in FUTURE_KEYWORDS {
            self.parser.set_future_keyword(keyword, &None)?;
        }
        if !self.eat("package")? {
            return self.fail("a module must start with `package`");
        }
        let package = Ref::new(self.parser.parse_expr()?);
        let mut imports = Vec::new();
        let mut rules = Vec::new();
        while !self.at_end() {
            if self.eat("import")? {
                imports.push(self.import()?);
            } else if self.at("default") {
                if let ParsedRule::Default { refr, args, value, .. } = &self.parser.parse_default_rule()? {
                    let branches = vec![Branch { value: Some(value.clone()), body: [].into(), opening: None }];
                    rules.push(Rule {
                        name: refr.clone(),
                        parameters: args.clone(),
                        contains: false,
                        default: true,
                        branches,
                        renamed: None,
                    });
                }
            } else if !self.eat(";")? {
                self.rule(&mut rules)?;
            }
        }
        Ok((package, imports, rules))
    }

    fn import(&mut self) -> Result<Import, Failure> {
        let path = Ref::new(self.parser.parse_expr()?);
        let alias = match self.eat("as")?.then(|| self.parser.parse_expr()).transpose()? {
            Some(Expr::Var { ref span, .. }) => Some(name(span).to_owned()),
            Some(other) => return Err(other.span().error("expecting a name after `as`").into()),
            None => None,
        };
        Ok(Import { path, alias })
    }

    fn rule(&mut self, rules: &mut Vec<Rule>) -> Result<(), Failure> {
        let (mut name, parameters, mut value, mut contains) = match self.parser.parse_rule_head()? {
            RuleHead::Compr { refr, assign, .. } => (refr, Vec::new(), assign.map(|assign| assign.value), false),
            RuleHead::Func { refr, args, assign, .. } => (refr, args, assign.map(|assign| assign.value), false),
            RuleHead::Set { refr, key, span } => {
                let is_old_form = key.as_ref().is_none_or(|key| {
                    !span.source.contents()[refr.span().end as usize..key.span().start as usize].contains("contains")
                });
                if is_old_form && self.version == Version::V1 {
                    return Err(span.error("Rego v1 needs `contains` for a set rule, and `if` before a body").into());
                }
                (refr, Vec::new(), key, true)
            }
        };
        if self.version == Version::V0 && [ESCAPE, "if"].concat() == self.parser.token_text()
            || self.version == Version::V0
                && [ESCAPE, "contains"].concat() == self.parser.token_text()
                && value.is_none()
        {
            return self.fail("this keyword needs Rego v1, or `import future.keywords`");
        }
        // regorus does not see that `p[x]` is a set rule when the next rule starts with a keyword.
        contains |= self.version != Version::V1
            && value.is_none()
            && parameters.is_empty()
            && (self.at("default") || self.at("import"));
        // In v0, `p.key { … }` means `p["key"] { … }`.
        if contains && value.is_none() {
            match &*name.clone() {
                Expr::RefDot { refr, field: (span, key), .. } => {
                    let member = Expr::String { span: span.clone(), value: key.clone(), eidx: 0 };
                    name = refr.clone();
                    value = Some(Ref::new(member));
                }
                Expr::RefBrack { refr, index, .. } => (name, value) = (refr.clone(), Some(index.clone())),
                _ => contains = false,
            }
        }
        let body = self.body()?;
        if body.is_none() && value.is_none() && (parameters.is_empty() || self.version == Version::V1) {
            return Err(name.span().error("a rule needs a value or a body").into());
        }
        let branches = vec![Branch { value, body: body.unwrap_or_default().into(), opening: None }];
        let mut rule = Rule { name, parameters, contains, default: false, branches, renamed: None };
        while self.at("else") {
            if contains {
                return self.fail("`else` cannot follow a set rule");
            }
            let opening = Some(self.place());
            self.parser.next_token()?;
            let value = self.parser.parse_rule_assign()?.map(|assign| assign.value);
            let body = self.body()?.unwrap_or_default().into();
            rule.branches.push(Branch { value, body, opening });
        }
        rules.push(rule.clone());
        while self.at("{") {
            rule.branches.truncate(1);
            rule.branches[0].opening = Some(self.place());
            rule.branches[0].body = self.block()?.into();
            rules.push(rule.clone());
        }
        Ok(())
    }

    fn body(&mut self) -> Result<Option<Vec<LiteralStmt>>, Failure> {
        if self.eat("if")? {
            if !self.at("{") {
                return Ok(Some(vec![self.parser.parse_literal_stmt()?]));
            }
            // Braces open a block, unless they start a longer expression such as `{1, 2}[x]`.
            let mut trial = self.parser.clone();
            match trial.parse_literal_stmt() {
                Ok(statement) if !is_bare_set(&statement) => {
                    self.parser = trial;
                    return Ok(Some(vec![statement]));
                }
                _ => {}
            }
        } else if !self.at("{") {
            return Ok(None);
        } else if self.version == Version::V1 {
            return self.fail("Rego v1 needs `if` before a rule's body");
        }
        self.block().map(Some)
    }

    fn block(&mut self) -> Result<Vec<LiteralStmt>, Failure> {
        self.parser.next_token()?;
        let mut statements: Vec<LiteralStmt> = Vec::new();
        loop {
            if self.at("}") && statements.is_empty() {
                return self.fail("a body cannot be empty");
            }
            let statement = self.parser.parse_literal_stmt()?;
            let ends_line = statement.span.source.contents()[statement.span.end as usize..]
                .trim_start_matches('"')
                .starts_with('\n');
            statements.push(statement);
            let separated = self.eat(";")? || ends_line;
            if self.eat("}")? {
                return Ok(statements);
            }
            if !separated || self.at_end() {
                let hint = FUTURE_KEYWORDS.iter().find(|word| self.at(&[ESCAPE, word].concat()));
                return match hint {
                    Some(word) => self.fail(&format!("`{word}` needs Rego v1, or `import future.keywords.{word}`")),
                    None => self.fail("expecting `;`, a new line or `}`"),
                };
            }
        }
    }
}

fn is_bare_set(statement: &LiteralStmt) -> bool {
    match &statement.literal {
        Literal::Expr { expr, .. } => match &**expr {
            Expr::Set { .. } => true,
            Expr::Object { fields, .. } => fields.is_empty(),
            _ => false,
        },
        _ => false,
    }
}
