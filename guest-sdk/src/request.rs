//! A policy's input.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::{
    Cluster, Container, Metadata, PodSpec, Result, Verdict,
    json::{kind_of, nullable, parse},
    pod,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    /// Also what an object is judged under when there is no request, as in an audit.
    #[default]
    #[serde(alias = "")]
    Create,
    Update,
    Delete,
    Connect,
}

/// Who made a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct User {
    #[serde(deserialize_with = "nullable")]
    pub username: String,
    #[serde(deserialize_with = "nullable")]
    pub groups: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Kind {
    group: Option<String>,
    kind: Option<String>,
}

/// The large fields stay text until they are asked for.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields<'a> {
    operation: Option<Operation>,
    #[serde(deserialize_with = "nullable")]
    kind: Kind,
    name: Option<String>,
    namespace: Option<String>,
    sub_resource: Option<String>,
    #[serde(borrow)]
    user_info: Option<&'a RawValue>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
    #[serde(borrow)]
    namespace_object: Option<&'a RawValue>,
}

/// An admission request.
///
/// A method with a type parameter reads into any type that deserializes: [`Value`] for raw JSON, a struct of your own,
/// or one from `k8s-openapi`.
pub struct Request<'a> {
    text: &'a str,
    fields: Fields<'a>,
    cluster: &'a Cluster,
}

impl<'a> Request<'a> {
    pub(crate) fn new(text: &'a str, cluster: &'a Cluster) -> Result<Self> {
        Ok(Self { text, fields: parse("the request", text)?, cluster })
    }

    pub fn operation(&self) -> Operation {
        self.fields.operation.unwrap_or_default()
    }

    /// The object's API group, which is empty for the core group.
    pub fn group(&self) -> &str {
        self.fields.kind.group.as_deref().unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.fields.kind.kind.as_deref().unwrap_or_default()
    }

    /// Empty while the API server has yet to generate it.
    pub fn name(&self) -> &str {
        self.fields.name.as_deref().unwrap_or_default()
    }

    /// Empty for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        self.fields.namespace.as_deref().unwrap_or_default()
    }

    /// Such as `status`, or empty.
    pub fn subresource(&self) -> &str {
        self.fields.sub_resource.as_deref().unwrap_or_default()
    }

    pub fn user(&self) -> Result<User> {
        Ok(optional("the user", self.fields.user_info)?.unwrap_or_default())
    }

    /// The object as it would be stored, or the one that is being deleted.
    pub fn object<T: DeserializeOwned>(&self) -> Result<T> {
        parse("the object", self.object_text()?)
    }

    /// The object before an update or deletion.
    pub fn old_object<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        optional("the old object", self.fields.old_object)
    }

    /// The Namespace that the object is in.
    pub fn namespace_object<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        optional("the Namespace", self.fields.namespace_object)
    }

    /// The whole AdmissionRequest.
    pub fn whole<T: DeserializeOwned>(&self) -> Result<T> {
        parse("the request", self.text)
    }

    pub fn metadata(&self) -> Result<Metadata> {
        Metadata::of(self.object_text()?)
    }

    /// The spec of a Pod, or of the Pod template in any workload, custom ones included. [`PodSpec`] is a light `T`.
    pub fn pod_spec<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let object = self.object_text()?;
        match self.kind() {
            "" => pod::spec_of(&kind_of(object)?, object),
            kind => pod::spec_of(kind, object),
        }
    }

    /// Every regular, init and ephemeral container of [`Self::pod_spec`].
    pub fn containers(&self) -> Result<Vec<Container>> {
        Ok(self.pod_spec()?.map(PodSpec::into_all_containers).unwrap_or_default())
    }

    /// Allows the request with a patch of whatever `edit` changes. Declare [`About::mutates`](crate::About::mutates).
    pub fn edit(&self, edit: impl FnOnce(&mut Value)) -> Result<Verdict> {
        let before: Value = self.object()?;
        let mut after = before.clone();
        edit(&mut after);
        let patch = json_patch::diff(&before, &after);
        Ok(if patch.is_empty() { Verdict::allow() } else { Verdict::allow().with_patch(serde_json::to_value(patch)?) })
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster
    }

    fn object_text(&self) -> Result<&'a str> {
        Ok(self.fields.object.ok_or("the request has no object")?.get())
    }
}

fn optional<T: DeserializeOwned>(what: &str, value: Option<&RawValue>) -> Result<Option<T>> {
    value.map(|value| parse(what, value.get())).transpose()
}
