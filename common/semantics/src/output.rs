//! The one gate that every rendered object passes, whatever language made it.

use std::collections::HashSet;

use serde_json::Value;
use witgate_limits::{Breach, Limit, Limits};

use crate::{
    names::{self, group_of, quoted},
    weight_of,
};

/// In the host's memory, the objects may take this many times the `output` limit.
const PARSED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the template {0}")]
    Breach(#[from] Breach),
    /// `position` counts from 1. `problem` may quote the output.
    #[error("rendered object {position} {problem}")]
    Object { position: usize, problem: String },
}

/// Where a template may put objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// A tenant's, in its own namespace.
    Tenant,
    /// In its subject's namespace. `opt_in` names the setting that would allow others.
    Subject {
        opt_in: &'static str,
    },
    Anywhere,
}

/// What a template printed, with its names checked and its namespaces not yet set.
pub struct Printed {
    heads: Vec<Head>,
    objects: Vec<Value>,
}

struct Head {
    api_version: String,
    kind: String,
    name: String,
}

impl Head {
    fn names(&self, object: &Value) -> bool {
        object["kind"] == *self.kind
            && object["metadata"]["name"] == *self.name
            && object["apiVersion"].as_str().map(group_of) == Some(group_of(&self.api_version))
    }
}

impl Printed {
    pub fn read(texts: &[String], limits: &Limits) -> Result<Self, Error> {
        if texts.len() > limits.rendered_objects {
            return Err(limits.breach(Limit::RenderedObjects).into());
        }
        if texts.iter().map(|text| weight_of(text)).sum::<usize>() > PARSED * limits.output.0 {
            return Err(limits.breach(Limit::Output).into());
        }
        let read = texts.iter().enumerate().map(|(index, text)| read(text).map_err(|problem| at(index, problem)));
        let (heads, objects) = read.collect::<Result<_, _>>()?;
        Ok(Self { heads, objects })
    }

    /// The apiVersion and kind of each object.
    pub fn types(&self) -> Vec<(&str, &str)> {
        self.heads.iter().map(|head| (head.api_version.as_str(), head.kind.as_str())).collect()
    }

    /// `namespaced` says of each of [`Self::types`] whether it is. `home` is the subject's namespace. `edited` is the
    /// subject of a template that only sets fields, which is always within its reach.
    pub fn into_placed(
        self,
        namespaced: &[bool],
        reach: Reach,
        home: Option<&str>,
        edited: Option<&Value>,
    ) -> Result<Vec<Value>, Error> {
        let Self { heads, mut objects } = self;
        assert_eq!(heads.len(), namespaced.len(), "each object needs its scope");
        let mut seen = HashSet::new();
        for (index, head) in heads.iter().enumerate() {
            let is_namespaced =
                namespaced[index] && !objects.iter().any(|other| defines_as_cluster_scoped(other, head));
            let named = |problem| at(index, format!("({} {}) {problem}", head.kind, head.name));
            let reach = if !is_namespaced && edited.is_some_and(|subject| head.names(subject)) {
                Reach::Anywhere
            } else {
                reach
            };
            let namespace = place(&mut objects[index], is_namespaced, reach, home).map_err(named)?;
            if !seen.insert((group_of(&head.api_version), &head.kind, namespace, &head.name)) {
                return Err(named("appears twice".to_owned()));
            }
        }
        Ok(objects)
    }
}

/// The namespace that a subject is, or is in.
pub fn home_of(subject: &Value) -> Option<&str> {
    let is_namespace = subject["kind"] == "Namespace" && subject["apiVersion"] == "v1";
    subject["metadata"][if is_namespace { "name" } else { "namespace" }].as_str().filter(|name| !name.is_empty())
}

/// Whether a rendered object's status says anything. One that was pasted from `kubectl create -o yaml` does not.
pub fn has_status(object: &Value) -> bool {
    fn says_something(value: &Value) -> bool {
        value.as_object().map_or(!value.is_null(), |fields| fields.values().any(says_something))
    }
    says_something(&object["status"])
}

/// The warning for an object of `kind` that [`has_status`] which its template does not write.
pub fn status_warning(kind: &str) -> String {
    format!(
        "the status of the generated {kind} is not written; remove it from the template, or set spec.ownership to Fields"
    )
}

fn at(index: usize, problem: String) -> Error {
    Error::Object { position: index + 1, problem }
}

fn read(text: &str) -> Result<(Head, Value), String> {
    let mut object: Value = serde_json::from_str(text).map_err(|error| format!("is not JSON: {error}"))?;
    if !object.is_object() {
        return Err("is not a map with apiVersion, kind and metadata".to_owned());
    }
    // A name such as 2024 is a number to YAML.
    for pointer in ["/metadata/name", "/metadata/namespace"] {
        if let Some(value) = object.pointer_mut(pointer).filter(|value| value.is_number() || value.is_boolean()) {
            *value = value.to_string().into();
        }
    }
    let field = |path: &str, is_valid: fn(&str) -> bool| match path.split('.').fold(&object, |value, key| &value[key]) {
        Value::String(text) if is_valid(text) => Ok(text.clone()),
        Value::String(text) => Err(format!("has the invalid {path} {}", quoted(text))),
        Value::Null => Err(format!("has no {path}")),
        _ => Err(format!("has a {path} that is not text")),
    };
    let is_rbac = object["apiVersion"].as_str().map(group_of) == Some("rbac.authorization.k8s.io");
    let head = Head {
        api_version: field("apiVersion", names::is_api_version)?,
        kind: field("kind", names::is_kind)?,
        name: field("metadata.name", if is_rbac { names::is_rbac_name } else { names::is_object_name })?,
    };
    if !object["metadata"]["namespace"].is_null() {
        field("metadata.namespace", |name| name.is_empty() || names::is_label(name))?;
    }
    Ok((head, object))
}

fn defines_as_cluster_scoped(crd: &Value, head: &Head) -> bool {
    crd["kind"] == "CustomResourceDefinition"
        && crd["spec"]["scope"] == "Cluster"
        && crd["spec"]["group"] == group_of(&head.api_version)
        && crd["spec"]["names"]["kind"] == head.kind.as_str()
}

/// Sets the object's namespace, and returns it.
fn place(object: &mut Value, is_namespaced: bool, reach: Reach, home: Option<&str>) -> Result<Option<String>, String> {
    let given = object["metadata"].as_object_mut().and_then(|metadata| metadata.remove("namespace"));
    let given = given.as_ref().and_then(Value::as_str).filter(|name| !name.is_empty());
    let namespace = match given.or(home) {
        _ if !is_namespaced => None,
        None => return Err("needs a metadata.namespace, since its subject has none".to_owned()),
        namespace => namespace,
    };
    if namespace.is_none() || namespace != home {
        let place = || namespace.map_or("is cluster-scoped".to_owned(), |name| format!("is in namespace {name}"));
        match reach {
            Reach::Tenant => {
                return Err(format!("{}, but a WasmTemplate generates objects in its own namespace only", place()));
            }
            Reach::Subject { opt_in } => {
                return Err(format!(
                    "{}, but objects stay in their subject's namespace unless {opt_in} is set",
                    place()
                ));
            }
            Reach::Anywhere => {}
        }
    }
    if let Some(namespace) = namespace {
        object["metadata"]["namespace"] = namespace.into();
    }
    Ok(namespace.map(str::to_owned))
}
