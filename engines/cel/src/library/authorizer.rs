//! `authorizer`: checks of access, which the host answers between rounds.
//!
//! A check without an answer is an error, so the round goes on and gathers the other checks. Its verdict is dropped.

use std::sync::LazyLock;

use cel::{
    Env,
    common::{
        types::{CelMap, CelString},
        value::Val,
    },
};
use witgate_engine_kit::Query;
use witgate_semantics::{
    access::{self, Attributes, Check, NO_USER},
    names,
};

use super::{Declared, Overloads, answers};
use crate::{
    tree::{Node, Root},
    value,
};

/// The functions that make the two variables out of `request`. No expression can spell them.
const AUTHORIZER: &str = "authorizer of";
const REQUEST_RESOURCE: &str = "requestResource of";
const FUNCTIONS: [&str; 16] = [
    AUTHORIZER,
    REQUEST_RESOURCE,
    "serviceAccount",
    "path",
    "group",
    "resource",
    "subresource",
    "namespace",
    "name",
    "fieldSelector",
    "labelSelector",
    "check",
    "allowed",
    "reason",
    "errored",
    "error",
];

/// A check as far as it has been put together.
#[derive(Clone, Debug, Default, PartialEq)]
struct Partial {
    check: Check,
    has_user: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Authorizer(Partial);
#[derive(Clone, Debug, PartialEq)]
struct PathCheck(Partial);
#[derive(Clone, Debug, PartialEq)]
struct GroupCheck(Partial);
#[derive(Clone, Debug, PartialEq)]
struct ResourceCheck(Partial);
#[derive(Clone, Debug, PartialEq)]
struct Decision(access::Decision);

opaque!(Authorizer, "kubernetes.authorization.Authorizer");
opaque!(PathCheck, "kubernetes.authorization.PathCheck");
opaque!(GroupCheck, "kubernetes.authorization.GroupCheck");
opaque!(ResourceCheck, "kubernetes.authorization.ResourceCheck");
opaque!(Decision, "kubernetes.authorization.Decision");

/// The environment that has this function, if it is one of these. It is built only for a policy that names one.
pub(super) fn environment_of(function: &str) -> Option<&'static Env> {
    static ENVIRONMENT: LazyLock<Env> = LazyLock::new(|| {
        let mut environment = Env::default();
        declare(&mut environment).expect("no two overloads overlap");
        environment
    });
    FUNCTIONS.contains(&function).then(|| &*ENVIRONMENT)
}

/// What the variable of this name evaluates to, if it is `authorizer` or `authorizer.requestResource`.
pub(crate) fn variable(name: &str) -> Option<Node> {
    let function = Overloads::named(match name {
        "authorizer" => AUTHORIZER,
        "authorizer.requestResource" => REQUEST_RESOURCE,
        _ => return None,
    })?;
    Some(Node::Call { function, is_method: false, shortcut: None, arguments: vec![Node::Root(Root::Request)] })
}

/// Whether this is the message of an expression that needed a user and had none.
pub(crate) fn lacked_user(message: &str) -> bool {
    message.contains(NO_USER)
}

fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function AUTHORIZER => |request: CelMap| Authorizer(Partial::of(request));
        function REQUEST_RESOURCE => |request: CelMap| ResourceCheck(Partial::of_resource(request));
        method "serviceAccount" => |of: Authorizer, namespace: CelString, name: CelString| of.service_account(namespace, name)?;
        method "path" => |of: Authorizer, path: CelString| PathCheck(of.0.with(|all| &mut all.path, filled(path, "path")?));
        method "group" => |of: Authorizer, group: CelString| GroupCheck(of.0.with(|all| &mut all.group, group));
        method "resource" => |of: GroupCheck, name: CelString| ResourceCheck(of.0.with(|all| &mut all.resource, filled(name, "resource")?));
        method "subresource" => |of: ResourceCheck, name: CelString| ResourceCheck(of.0.with(|all| &mut all.subresource, name));
        method "namespace" => |of: ResourceCheck, name: CelString| ResourceCheck(of.0.with(|all| &mut all.namespace, name));
        method "name" => |of: ResourceCheck, name: CelString| ResourceCheck(of.0.with(|all| &mut all.name, name));
        method "fieldSelector" => |of: ResourceCheck, text: CelString| ResourceCheck(of.0.with(|all| &mut all.field_selector, text));
        method "labelSelector" => |of: ResourceCheck, text: CelString| ResourceCheck(of.0.with(|all| &mut all.label_selector, text));
        method "check" => |of: PathCheck, verb: CelString| of.0.decide(verb)?;
        method "check" => |of: ResourceCheck, verb: CelString| of.0.decide(verb)?;
        method "allowed" => |decision: Decision| decision.0.allowed;
        method "reason" => |decision: Decision| decision.0.reason.as_str();
        method "errored" => |decision: Decision| !decision.0.evaluation_error.is_empty();
        method "error" => |decision: Decision| decision.0.evaluation_error.as_str();
    }
    Ok(())
}

fn filled<'a>(text: &'a str, what: &str) -> Result<&'a str, String> {
    if text.trim().is_empty() { Err(format!("{what} must not be empty")) } else { Ok(text) }
}

/// The string at a path of fields, or else an empty one.
fn text_at(map: &dyn Val, path: &[&str]) -> String {
    match path {
        [] => map.downcast_ref::<CelString>().map(|text| text.inner().to_owned()),
        [first, rest @ ..] => value::field(map, first).map(|inner| text_at(&*inner, rest)),
    }
    .unwrap_or_default()
}

impl Authorizer {
    fn service_account(&self, namespace: &str, name: &str) -> Result<Self, &'static str> {
        if !names::is_subdomain(name) {
            return Err("Invalid service account name");
        }
        if !names::is_label(namespace) {
            return Err("Invalid service account namespace");
        }
        let service_account = Some((namespace.to_owned(), name.to_owned()));
        Ok(Self(Partial { check: Check { service_account, ..Check::default() }, has_user: true }))
    }
}

impl Partial {
    fn of(request: &CelMap) -> Self {
        Self { has_user: !text_at(request, &["userInfo", "username"]).is_empty(), ..Self::default() }
    }

    fn of_resource(request: &CelMap) -> Self {
        let mut partial = Self::of(request);
        partial.check.attributes = Attributes {
            group: text_at(request, &["resource", "group"]),
            resource: text_at(request, &["resource", "resource"]),
            subresource: text_at(request, &["subResource"]),
            namespace: text_at(request, &["namespace"]),
            name: text_at(request, &["name"]),
            ..Attributes::default()
        };
        partial
    }

    fn with(&self, part: fn(&mut Attributes) -> &mut String, text: &str) -> Self {
        let mut changed = self.clone();
        text.clone_into(part(&mut changed.check.attributes));
        changed
    }

    fn decide(&self, verb: &str) -> Result<Decision, String> {
        let lookups = answers::current().ok_or("authorizer cannot be used here")?;
        if !self.has_user {
            return Err(NO_USER.to_owned());
        }
        let check = serde_json::to_string(&self.with(|all| &mut all.verb, verb).check);
        let query = Query {
            api_version: access::API_VERSION.to_owned(),
            kind: access::KIND.to_owned(),
            namespace: None,
            name: None,
            label_selector: Some(check.map_err(|error| error.to_string())?),
        };
        answers::first(&lookups, query).map(Decision)
    }
}
