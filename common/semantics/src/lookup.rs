//! A guest's read of the world.

use std::fmt;

use serde_json::{Value, json};

use crate::{
    names::{self, quoted},
    objects,
};

const LONGEST_SELECTOR: usize = 4096;

/// Questions to providers of external data travel as lookups of this kind, which no API server serves.
const EXTERNAL: (&str, &str) = ("externaldata.gatekeeper.sh/v1beta1", "ProviderRequest");

/// A guest's query. One that reaches the world has its names checked and its namespace settled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lookup {
    pub api_version: String,
    pub kind: String,
    /// None for a cluster-scoped kind, or for a list across all namespaces.
    pub namespace: Option<String>,
    /// None for a list.
    pub name: Option<String>,
    /// Unchecked text in `kubectl --selector` syntax.
    pub label_selector: Option<String>,
}

impl Lookup {
    pub fn of_provider(provider: &str, keys: &[String]) -> Self {
        let (name, label_selector) = (Some(provider.to_owned()), Some(json!(keys).to_string()));
        Self { api_version: EXTERNAL.0.to_owned(), kind: EXTERNAL.1.to_owned(), namespace: None, name, label_selector }
    }

    /// Whether it is of the kind that asks for external data, well formed or not.
    pub fn is_external(&self) -> bool {
        (self.api_version.as_str(), self.kind.as_str()) == EXTERNAL
    }

    /// The provider and the keys, if this asks for external data.
    pub fn external(&self) -> Option<(&str, Vec<String>)> {
        let keys = self.label_selector.as_deref().filter(|_| self.is_external())?;
        Some((self.name.as_deref()?, serde_json::from_str(keys).ok()?))
    }

    /// Refuses what could change the shape of a request to the API server.
    pub fn check_names(&self) -> Result<(), String> {
        let Self { api_version, kind, namespace, name, label_selector } = self;
        let valid = |text: Option<&String>, is_valid: fn(&str) -> bool, what| match text {
            Some(text) if !is_valid(text) => Err(format!("{} is not {what}", quoted(text))),
            _ => Ok(()),
        };
        valid(Some(api_version), names::is_api_version, "an apiVersion")?;
        valid(Some(kind), names::is_kind, "a kind")?;
        valid(namespace.as_ref(), |name| name.is_empty() || names::is_label(name), "a namespace")?;
        valid(name.as_ref(), names::is_object_name, "an object's name")?;
        valid(label_selector.as_ref(), |text| text.len() <= LONGEST_SELECTOR, "a label selector")?;
        if name.is_some() && label_selector.is_some() {
            return Err("a name and a label selector do not go together".to_owned());
        }
        Ok(())
    }

    /// `reads` are the groups and kinds that the module describes.
    pub fn check_declared<'a>(&self, reads: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<(), String> {
        let Self { api_version, kind, .. } = self;
        if names::is_among(names::group_of(api_version), kind, reads) {
            return Ok(());
        }
        Err(format!("{kind} of {api_version} is not among the `reads` that the module describes"))
    }

    /// Settles the namespace of a lookup of a namespaced kind. `tenant` is the guest's own namespace, if it is a
    /// tenant's, and `home` that of the request or the subject.
    pub fn place(&mut self, tenant: Option<&str>, home: Option<&str>) -> Result<(), String> {
        self.namespace = match (tenant, self.namespace.take().filter(|name| !name.is_empty())) {
            (Some(own), Some(other)) if other != own => {
                return Err(format!("it may read only its own namespace {own}, not {other}"));
            }
            (Some(own), _) => Some(own.to_owned()),
            (None, None) if self.name.is_some() => {
                Some(home.ok_or_else(|| format!("{self} needs a namespace"))?.to_owned())
            }
            (None, given) => given,
        };
        Ok(())
    }
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((provider, _)) = self.external() {
            return write!(f, "keys at the provider {provider}");
        }
        write!(f, "{} {}", self.kind, self.name.as_deref().unwrap_or("objects"))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in namespace {namespace}"))
    }
}

/// Where an object is below Rego's `data.inventory`.
pub fn inventory_path_of(object: &Value) -> Vec<String> {
    let text = |pointer| objects::text(object, pointer);
    inventory_path(text("/metadata/namespace"), ["/apiVersion", "/kind", "/metadata/name"].map(text))
}

/// `rest` is the apiVersion, the kind and the name.
pub fn inventory_path(namespace: &str, rest: [&str; 3]) -> Vec<String> {
    let scope = match namespace {
        "" => vec!["cluster"],
        namespace => vec!["namespace", namespace],
    };
    scope.into_iter().chain(rest).map(str::to_owned).collect()
}
