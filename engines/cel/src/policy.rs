//! A policy's source, checked and compiled.

use std::collections::BTreeMap;

use cel::common::types::Kind;
use serde::Deserialize;
use witgate_engine_kit::{Diagnostic, Source, normalize_source};

use crate::{
    claims::EXPECTED,
    compile::{Expression, compile},
    types::{Inference, Type},
    value::{self, Json, Value},
};

/// The variables that every policy has.
const GIVEN_VARIABLES: [&str; 2] = ["params", "anyObject"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    validations: Option<Vec<ValidationSpec>>,
    mutations: Option<Vec<MutationSpec>>,
    claims: Option<Vec<ClaimSpec>>,
    variables: Option<Vec<Named>>,
    match_conditions: Option<Vec<Named>>,
    failure_policy: Option<FailurePolicy>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ValidationSpec {
    expression: String,
    message: Option<String>,
    message_expression: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MutationSpec {
    patch_type: PatchType,
    apply_configuration: Option<Named>,
    json_patch: Option<Named>,
}

#[derive(Clone, Copy, Deserialize)]
pub(crate) enum PatchType {
    ApplyConfiguration,
    JSONPatch,
}

#[derive(Deserialize)]
struct ClaimSpec {
    expression: String,
    noun: Option<String>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(default)]
    name: String,
    expression: String,
}

#[derive(Deserialize, PartialEq)]
enum FailurePolicy {
    Fail,
    Ignore,
}

pub struct Policy {
    pub(crate) params: Value,
    /// `variables.params`.
    pub(crate) parameters: Value,
    pub(crate) variables: Vec<(String, Expression)>,
    pub(crate) conditions: Vec<Expression>,
    pub(crate) validations: Vec<Validation>,
    pub(crate) mutations: Vec<Mutation>,
    pub(crate) claims: Vec<ClaimRule>,
    pub(crate) ignores_errors: bool,
    pub(crate) is_gatekeeper: bool,
    pub(crate) checks_access: bool,
    pub(crate) looks_up_images: bool,
    pub(crate) warnings: Vec<Diagnostic>,
}

pub(crate) struct Validation {
    pub(crate) expression: Expression,
    pub(crate) message_expression: Option<Expression>,
    /// The message to use when the message expression is absent or gives nothing usable.
    pub(crate) message: String,
}

pub(crate) struct Mutation {
    pub(crate) patch_type: PatchType,
    pub(crate) expression: Expression,
}

pub(crate) struct ClaimRule {
    pub(crate) expression: Expression,
    /// For the claims that name none.
    pub(crate) noun: Option<String>,
}

impl Policy {
    pub(crate) fn load(source: Source, parameters: &str) -> Result<Self, Diagnostic> {
        let is_gatekeeper = match &*source.dialect {
            "gatekeeper" => true,
            "" => false,
            other => return Err(Diagnostic::new("", format!("there is no dialect {other:?} of CEL"))),
        };
        let file = source.into_only_file()?;
        let spec: Spec = serde_json::from_str(&file.text).map_err(|error| Diagnostic::new(&file.name, error))?;
        let Json(params) = serde_json::from_str(parameters).map_err(|error| Diagnostic::new("parameters", error))?;
        let parameters = if is_gatekeeper {
            value::field(&*params, "spec").and_then(|spec| Some(value::field(&*spec, "parameters")?.into_owned()))
        } else {
            Some(params.clone())
        };

        let mut compiler = Compiler { is_gatekeeper, ..Compiler::default() };
        let mut variables = Vec::new();
        for (at, Named { name, expression }) in spec.variables.into_iter().flatten().enumerate() {
            let (compiled, found) = compiler.compile(&format!("variables[{at}].expression"), expression)?;
            check_name(&name, &compiler.numbers)
                .map_err(|cause| Diagnostic::new(&format!("variables[{at}].name"), cause))?;
            compiler.numbers.insert(name.clone(), variables.len());
            compiler.types.push(found);
            compiler.request_parts.push(compiler.request_part(&compiled));
            variables.push((name, compiled));
        }
        let conditions = spec.match_conditions.into_iter().flatten().enumerate();
        let conditions = conditions
            .map(|(at, named)| compiler.condition(&format!("matchConditions[{at}].expression"), named.expression))
            .collect::<Result<_, _>>()?;
        let validations = spec.validations.into_iter().flatten().enumerate();
        let validations: Vec<_> =
            validations.map(|(at, spec)| compiler.validation(at, spec)).collect::<Result<_, _>>()?;
        let mutations = spec.mutations.into_iter().flatten().enumerate();
        let mutations: Vec<_> = mutations.map(|(at, spec)| compiler.mutation(at, spec)).collect::<Result<_, _>>()?;
        let claims = spec.claims.into_iter().flatten().enumerate();
        let claims: Vec<_> = claims.map(|(at, spec)| compiler.claim(at, spec)).collect::<Result<_, _>>()?;

        if validations.is_empty() && mutations.is_empty() && claims.is_empty() {
            let cause = Diagnostic::new(
                "validations",
                "a policy needs at least one validation, mutation or claim to do anything",
            );
            // Gatekeeper loads it.
            if !is_gatekeeper {
                return Err(cause);
            }
            compiler.warnings.push(cause);
        }
        Ok(Self {
            params,
            parameters: parameters.unwrap_or_else(value::null),
            variables,
            conditions,
            validations,
            mutations,
            claims,
            ignores_errors: spec.failure_policy == Some(FailurePolicy::Ignore),
            is_gatekeeper,
            checks_access: compiler.checks_access,
            looks_up_images: compiler.looks_up_images,
            warnings: compiler.warnings,
        })
    }

    /// False for a policy that only mutates. In any other, a match condition that fails is a violation.
    pub(crate) fn validates(&self) -> bool {
        !self.validations.is_empty() || self.mutations.is_empty()
    }
}

/// Compiles a policy's expressions in order.
#[derive(Default)]
struct Compiler {
    /// The number of each variable so far, by name.
    numbers: BTreeMap<String, usize>,
    /// The type of each variable so far, by number.
    types: Vec<Type>,
    /// What each variable so far reads of the request besides `object`, by number.
    request_parts: Vec<Option<String>>,
    is_gatekeeper: bool,
    checks_access: bool,
    looks_up_images: bool,
    warnings: Vec<Diagnostic>,
}

impl Compiler {
    fn compile(&mut self, field: &str, text: String) -> Result<(Expression, Type), Diagnostic> {
        self.check(field, compile(&self.numbers, false, field, text)?)
    }

    fn check(&mut self, field: &str, mut expression: Expression) -> Result<(Expression, Type), Diagnostic> {
        if expression.reads.authorizer && self.is_gatekeeper {
            return Err(Diagnostic::new(field, "as in Gatekeeper, a ConstraintTemplate has no authorizer"));
        }
        self.checks_access |= expression.reads.authorizer;
        self.looks_up_images |= expression.reads.images;
        let mut inference = Inference::new(&self.types);
        let found = inference.of(&mut expression.tree);
        if let Some(cause) = inference.refusal {
            return Err(Diagnostic::new(field, cause));
        }
        inference.warnings.dedup();
        self.warnings.extend(inference.warnings.into_iter().map(|warning| Diagnostic::new(field, warning)));
        Ok((expression, found))
    }

    fn condition(&mut self, field: &str, text: String) -> Result<Expression, Diagnostic> {
        let (expression, found) = self.compile(field, text)?;
        match found.other_than(Kind::Boolean) {
            Some(other) => Err(Diagnostic::new(field, format!("must evaluate to bool but got {other}"))),
            None => Ok(expression),
        }
    }

    fn message(&mut self, field: &str, text: String) -> Result<Expression, Diagnostic> {
        let (expression, found) = self.compile(field, text)?;
        if expression.reads.authorizer {
            return Err(Diagnostic::new(field, "as in Kubernetes, a message cannot use authorizer"));
        }
        if let Some(other) = found.other_than(Kind::String) {
            self.warnings
                .push(Diagnostic::new(field, format!("is never used, as it must evaluate to string but got {other}")));
        }
        Ok(expression)
    }

    fn request_part(&self, Expression { reads, .. }: &Expression) -> Option<String> {
        let of_variables = || reads.variables.iter().find_map(|number| self.request_parts[*number].clone());
        reads.request_part.clone().or_else(of_variables)
    }

    fn claim(&mut self, at: usize, ClaimSpec { expression, noun }: ClaimSpec) -> Result<ClaimRule, Diagnostic> {
        let field = format!("claims[{at}].expression");
        let (expression, found) = self.compile(&field, expression)?;
        if let Some(part) = self.request_part(&expression) {
            let cause = format!("a claim cannot read {part}, even through a variable: it sees only object and params");
            return Err(Diagnostic::new(&field, cause));
        }
        let item = if let Type::List(item) = &found { &**item } else { &found };
        match item.other_than(Kind::String).filter(|_| !matches!(item, Type::Map(_))) {
            Some(other) => Err(Diagnostic::new(&field, format!("{EXPECTED} but got {other}"))),
            None => Ok(ClaimRule { expression, noun }),
        }
    }

    fn mutation(&mut self, at: usize, spec: MutationSpec) -> Result<Mutation, Diagnostic> {
        let MutationSpec { patch_type, apply_configuration, json_patch } = spec;
        let (name, given, other, literal) = match patch_type {
            PatchType::ApplyConfiguration => ("applyConfiguration", apply_configuration, json_patch, "Object"),
            PatchType::JSONPatch => ("jsonPatch", json_patch, apply_configuration, "JSONPatch"),
        };
        let Some(Named { expression, .. }) = given.filter(|_| other.is_none()) else {
            let cause = format!("this patchType takes the field {name}, and no other");
            return Err(Diagnostic::new(&format!("mutations[{at}].patchType"), cause));
        };
        let field = format!("mutations[{at}].{name}.expression");
        let (expression, found) = self.check(&field, compile(&self.numbers, true, &field, expression)?)?;
        let (wanted, other) = match (patch_type, &found) {
            (PatchType::ApplyConfiguration, _) => (literal, found.other_than_literal(literal)),
            (_, Type::List(item)) => {
                ("a list of JSONPatch", item.other_than_literal(literal).map(|item| format!("a list of {item}")))
            }
            _ => ("a list of JSONPatch", found.other_than(Kind::List)),
        };
        match other {
            Some(other) => Err(Diagnostic::new(&field, format!("must evaluate to {wanted} but got {other}"))),
            None => Ok(Mutation { patch_type, expression }),
        }
    }

    fn validation(&mut self, at: usize, mut spec: ValidationSpec) -> Result<Validation, Diagnostic> {
        normalize_source(&mut spec.expression);
        if let Some(message) = &mut spec.message {
            normalize_source(message);
        }
        let written = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let message = written(spec.message).unwrap_or_else(|| format!("failed expression: {}", spec.expression.trim()));
        let message_field = format!("validations[{at}].messageExpression");
        Ok(Validation {
            expression: self.condition(&format!("validations[{at}].expression"), spec.expression)?,
            message_expression: written(spec.message_expression)
                .map(|text| self.message(&message_field, text))
                .transpose()?,
            message: message.trim().to_owned(),
        })
    }
}

fn check_name(name: &str, earlier: &BTreeMap<String, usize>) -> Result<(), String> {
    let is_identifier =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if GIVEN_VARIABLES.contains(&name) || name.starts_with("gatekeeper_internal_") {
        Err(format!("the name {name:?} is reserved"))
    } else if earlier.contains_key(name) {
        Err(format!("an earlier variable is named {name:?} too"))
    } else if is_identifier {
        Ok(())
    } else {
        Err(format!("{name:?} is not an identifier"))
    }
}
