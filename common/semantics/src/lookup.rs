//! A guest's reads of the world.
//!
//! A guest that needs objects returns queries, and is called again with the answers. [`LookupLoop`] holds the rules and
//! the limits of that loop. It does no I/O, so the async host and the blocking runner both drive it.

use std::fmt;

use serde_json::Value;
use witgate_limits::{Breach, Limit, Limits};

use crate::{
    Found,
    access::{self, AccessReview},
    image::{self, ImageLookup},
    names::{self, quoted},
    objects,
    request::UserInfo,
};

const LONGEST_SELECTOR: usize = 4096;

/// A guest asks a provider of external data with a query of this apiVersion and kind, which no API server serves.
const EXTERNAL: (&str, &str) = ("externaldata.gatekeeper.sh/v1beta1", "ProviderRequest");

/// Likewise for the [type](crate::kubernetes::openapi::Type) of a custom kind. The name is `KIND.VERSION.GROUP`.
const SCHEMA: (&str, &str) = ("schemas.witgate.dev/v1", "Schema");

/// Whether a query of this apiVersion and kind asks for a kind's schema. Anyone may, since the API server publishes it.
pub fn is_schema(api_version: &str, kind: &str) -> bool {
    (api_version, kind) == SCHEMA
}

/// A query as the guest wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// The guest contract has no field for a provider's keys, a check of access or an image, so they travel here as JSON.
    pub label_selector: Option<String>,
}

/// A query that has been checked. The world is given it once its namespace is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lookup {
    pub api_version: String,
    pub kind: String,
    /// None for a cluster-scoped kind, or for a list across all namespaces.
    pub namespace: Option<String>,
    /// None for a list.
    pub name: Option<String>,
    /// Unchecked text in `kubectl --selector` syntax.
    pub label_selector: Option<String>,
    /// Set only in a lookup of external data, where `name` is the Provider's.
    pub provider_keys: Option<Vec<String>>,
    /// Set only in a check of access.
    pub access_review: Option<Box<AccessReview>>,
    /// Set only in a lookup of an image, where `namespace` is that of the request or the subject.
    pub image: Option<Box<ImageLookup>>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("made an invalid lookup: {0}")]
    Invalid(String),
}

/// The guest whose queries are checked.
pub struct Reader<'a> {
    /// The guest's namespace, if it is a tenant's.
    pub tenant: Option<&'a str>,
    /// The namespace of the request or the subject.
    pub home: Option<&'a str>,
    /// Who makes the request. None for a template.
    pub requester: Option<&'a UserInfo>,
    /// The groups and kinds that its module describes. None for inline source, which may read any.
    pub reads: Option<Vec<(&'a str, &'a str)>>,
    pub limits: &'a Limits,
}

/// What one guest has asked and been given so far, on one input.
///
/// Each time that the guest asks, call [`start_round`](Self::start_round). Then for each query, [`accept`](Self::accept)
/// it, [`place`](Lookup::place) it, fetch it, and [`count_answer`](Self::count_answer). Any error ends the guest's call.
#[derive(Default)]
pub struct LookupLoop {
    asked: Vec<Query>,
    rounds: usize,
    bytes: usize,
}

impl LookupLoop {
    pub fn start_round(&mut self, limits: &Limits) -> Result<(), Error> {
        self.rounds += 1;
        if self.rounds > limits.lookup_rounds {
            return Err(limits.breach(Limit::LookupRounds).into());
        }
        Ok(())
    }

    /// The lookup that answers `query`. None if the guest has asked the same before.
    pub fn accept(&mut self, query: Query, reader: &Reader) -> Result<Option<Lookup>, Error> {
        if self.asked.contains(&query) {
            return Ok(None);
        }
        if self.asked.len() >= reader.limits.lookups {
            return Err(reader.limits.breach(Limit::Lookups).into());
        }
        let lookup = query.check(reader).map_err(Error::Invalid)?;
        self.asked.push(query);
        Ok(Some(lookup))
    }

    pub fn replace_answer(&mut self, old: &Found, new: &Found, limits: &Limits) -> Result<(), Error> {
        self.bytes -= old.bytes();
        self.count_answer(new, limits)
    }

    pub fn count_answer(&mut self, found: &Found, limits: &Limits) -> Result<(), Error> {
        self.bytes += found.bytes();
        if self.bytes > limits.lookup_size.0 {
            return Err(limits.breach(Limit::LookupSize).into());
        }
        Ok(())
    }
}

impl Query {
    pub fn of_schema(api_version: &str, kind: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let name = Some(format!("{kind}.{version}.{group}"));
        Self { api_version: SCHEMA.0.into(), kind: SCHEMA.1.into(), namespace: None, name, label_selector: None }
    }

    fn check(&self, reader: &Reader) -> Result<Lookup, String> {
        if is_schema(&self.api_version, &self.kind) {
            self.check_names()?;
            let lookup = Lookup::new(SCHEMA.0, SCHEMA.1, None, self.name.as_deref());
            return lookup
                .schema()
                .is_some()
                .then_some(lookup)
                .ok_or_else(|| "a schema is named after its kind".into());
        }
        if self.api_version == access::API_VERSION && self.kind == access::KIND {
            return self.check_access(reader);
        }
        if self.api_version == image::API_VERSION {
            return self.check_image(reader);
        }
        if (self.api_version.as_str(), self.kind.as_str()) != EXTERNAL {
            self.check_names()?;
            self.check_declared(reader)?;
            let Self { api_version, kind, namespace, name, label_selector } = self.clone();
            return Ok(Lookup { api_version, kind, namespace, name, label_selector, ..Lookup::default() });
        }
        self.check_declared(reader)?;
        if reader.tenant.is_some() {
            return Err("only a cluster policy may ask for external data".to_owned());
        }
        match (&self.name, self.label_selector.as_deref().and_then(parse_keys)) {
            (Some(provider), Some(keys)) if names::is_object_name(provider) => Ok(Lookup::of_provider(provider, keys)),
            _ => Err("external data takes the name of a Provider, and a list of strings as keys".to_owned()),
        }
    }

    fn check_access(&self, reader: &Reader) -> Result<Lookup, String> {
        self.check_declared(reader)?;
        let requester = reader.requester.ok_or("only a policy may check access")?;
        let asked = self.label_selector.as_deref().filter(|_| self.name.is_none() && self.namespace.is_none());
        let asked = asked.unwrap_or_default();
        if asked.len() > LONGEST_SELECTOR {
            return Err(format!("a check of access is longer than {LONGEST_SELECTOR} bytes"));
        }
        let access_review = Some(Box::new(AccessReview::new(asked, requester, reader.tenant)?));
        Ok(Lookup { access_review, ..Lookup::new(access::API_VERSION, access::KIND, None, None) })
    }

    fn check_image(&self, reader: &Reader) -> Result<Lookup, String> {
        let asked = self.label_selector.as_deref().filter(|_| self.name.is_none() && self.namespace.is_none());
        let asked = asked.ok_or("a lookup of an image has its argument as the selector, and no name or namespace")?;
        let image = Some(Box::new(ImageLookup::new(&self.kind, asked)?));
        self.check_declared(reader)?;
        Ok(Lookup { image, ..Lookup::new(image::API_VERSION, &self.kind, reader.tenant.or(reader.home), None) })
    }

    /// Refuses what could change the shape of a request to the API server.
    fn check_names(&self) -> Result<(), String> {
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

    fn check_declared(&self, reader: &Reader) -> Result<(), String> {
        let Self { api_version, kind, .. } = self;
        match &reader.reads {
            Some(reads) if !names::is_among(names::group_of(api_version), kind, reads.iter().copied()) => {
                Err(format!("{kind} of {api_version} is not among the `reads` that the module describes"))
            }
            _ => Ok(()),
        }
    }
}

fn parse_keys(json: &str) -> Option<Vec<String>> {
    serde_json::from_str(json).ok()
}

impl Lookup {
    /// The lookup of one object, or without a name of all objects of the kind.
    pub fn new(api_version: &str, kind: &str, namespace: Option<&str>, name: Option<&str>) -> Self {
        Self {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            namespace: namespace.map(str::to_owned),
            name: name.map(str::to_owned),
            ..Self::default()
        }
    }

    pub fn of_provider(provider: &str, keys: Vec<String>) -> Self {
        Self { provider_keys: Some(keys), ..Self::new(EXTERNAL.0, EXTERNAL.1, None, Some(provider)) }
    }

    pub fn is_external(&self) -> bool {
        self.provider_keys.is_some()
    }

    /// Whether it asks for objects of a kind that the cluster stores.
    pub fn is_of_objects(&self) -> bool {
        !self.is_external() && self.access_review.is_none() && self.image.is_none() && self.schema().is_none()
    }

    /// The group, the version and the kind, if this asks for a kind's schema.
    pub fn schema(&self) -> Option<(&str, &str, &str)> {
        let (kind, rest) =
            self.name.as_deref().filter(|_| is_schema(&self.api_version, &self.kind))?.split_once('.')?;
        rest.split_once('.').map(|(version, group)| (group, version, kind))
    }

    /// The provider and the keys, if this asks for external data.
    pub fn external(&self) -> Option<(&str, Vec<String>)> {
        Some((self.name.as_deref()?, self.provider_keys.clone()?))
    }

    /// Whether a guest's query with this `label_selector` asks for the same labels, provider's keys, rights or image.
    pub fn has_selector(&self, label_selector: Option<&str>) -> bool {
        if self.is_external() {
            label_selector.and_then(parse_keys) == self.provider_keys
        } else if let Some(review) = &self.access_review {
            label_selector == Some(&review.asked)
        } else if let Some(image) = &self.image {
            label_selector == Some(&image.asked)
        } else {
            label_selector == self.label_selector.as_deref()
        }
    }

    /// Sets the namespace that is read, once the scope of the kind is known. Only a lookup of objects needs one.
    pub fn place(&mut self, is_namespaced: bool, reader: &Reader) -> Result<(), Error> {
        self.namespace = match (reader.tenant, self.namespace.take().filter(|name| !name.is_empty())) {
            _ if !is_namespaced => None,
            (Some(tenant), Some(other)) if other != tenant => {
                return Err(Error::Invalid(format!("it may read only its own namespace {tenant}, not {other}")));
            }
            (Some(tenant), _) => Some(tenant.to_owned()),
            (None, None) if self.name.is_some() => {
                Some(reader.home.ok_or_else(|| Error::Invalid(format!("{self} needs a namespace")))?.to_owned())
            }
            (None, given) => given,
        };
        Ok(())
    }
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.as_deref().unwrap_or("objects");
        match &self.namespace {
            _ if let Some(review) = &self.access_review => review.fmt(f),
            _ if let Some(image) = &self.image => image.fmt(f),
            _ if self.is_external() => write!(f, "keys at the provider {name}"),
            Some(namespace) => write!(f, "{} {name} in namespace {namespace}", self.kind),
            None => write!(f, "{} {name}", self.kind),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_of_a_query_to_a_provider_are_read_once_and_still_identify_the_query() {
        let limits = Limits::default();
        let reader = Reader { tenant: None, home: None, requester: None, reads: None, limits: &limits };
        let query = |keys: &str| Query {
            api_version: EXTERNAL.0.to_owned(),
            kind: EXTERNAL.1.to_owned(),
            namespace: None,
            name: Some("images".to_owned()),
            label_selector: Some(keys.to_owned()),
        };
        let mut lookups = LookupLoop::default();
        let lookup = lookups.accept(query(r#"[ "a" ]"#), &reader).unwrap().unwrap();
        assert_eq!(lookup.external(), Some(("images", vec!["a".to_owned()])));
        assert!(lookup.has_selector(Some(r#"[ "a" ]"#)) && !lookup.has_selector(Some(r#"["b"]"#)));
        assert_eq!(lookups.accept(query(r#"[ "a" ]"#), &reader), Ok(None));
        assert!(lookups.accept(query("a=b"), &reader).is_err());
    }
}
