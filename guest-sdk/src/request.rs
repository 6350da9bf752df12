//! A policy's input.

use std::{borrow::Cow, collections::BTreeSet};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::{
    Cluster, Container, Metadata, PodSpec, Result, Verdict, edit,
    image::ImageField,
    json::{kind_of, nullable, parse, text_at},
    pod,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

impl User {
    /// Whether it is one of `users`, or in one of `groups`.
    pub fn is_among(&self, users: &[String], groups: &[String]) -> bool {
        users.contains(&self.username) || self.groups.iter().any(|group| groups.contains(group))
    }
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
        pod::spec_of(&self.object_kind()?, self.object_text()?)
    }

    /// What holds [`Self::pod_spec`] as `spec`, beside the Pods' `metadata`: a Pod itself, or a workload's template.
    pub fn pod_template<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        pod::template_of(&self.object_kind()?, self.object_text()?)
    }

    /// False for a deletion, and for an update that keeps the object's labels and its Pod spec or templates.
    ///
    /// Allow those, so that a workload that is older than the policy can still be scaled down, replaced and finalised.
    /// Labels count because they can bring an object into the policy's match.
    pub fn changes_pods(&self) -> Result<bool> {
        let (Operation::Update, Some(old)) = (self.operation(), self.fields.old_object) else {
            return Ok(self.operation() != Operation::Delete);
        };
        let kind = self.object_kind()?;
        // The API server writes equal values as equal text.
        let parts = |object| -> Result<_> {
            let pods = if kind == "Pod" { text_at(object, &["spec"]) } else { pod::template_text(&kind, object) };
            let of_jobs = if kind == "CronJob" { text_at(object, &["spec", "jobTemplate", "metadata"])? } else { None };
            Ok((pods?, of_jobs, text_at(object, &["metadata", "labels"])?))
        };
        Ok(parts(old.get())? != parts(self.object_text()?)?)
    }

    /// Every regular, init and ephemeral container of [`Self::pod_spec`].
    pub fn containers(&self) -> Result<Vec<Container>> {
        Ok(self.pod_spec()?.map(PodSpec::into_all_containers).unwrap_or_default())
    }

    /// Whether it is a Pod that only shows what a kubelet runs from its own files, and on which a patch has no effect.
    pub fn is_static_pod(&self) -> Result<bool> {
        let mark = ["metadata", "annotations", "kubernetes.io/config.mirror"];
        Ok(self.object_kind()? == "Pod" && text_at(self.object_text()?, &mark)?.is_some())
    }

    /// Every image of [`Self::pod_spec`]: those of its regular, init and ephemeral containers, and of its volumes.
    pub fn images(&self) -> Result<Vec<ImageField>> {
        pod::images_of(&self.object_kind()?, self.object_text()?)
    }

    /// The [`Self::images`] that the request brings in. A deletion has none, and an update only those that it changes.
    ///
    /// Patch only these. A running container restarts when its image changes, and the other images cannot change.
    pub fn new_images(&self) -> Result<Vec<ImageField>> {
        let old = match (self.operation(), self.fields.old_object) {
            (Operation::Delete, _) => return Ok(Vec::new()),
            (Operation::Update, Some(old)) => pod::images_of(&self.object_kind()?, old.get())?,
            _ => Vec::new(),
        };
        let old: BTreeSet<_> = old.iter().map(|field| (field.list, &field.name, &field.reference)).collect();
        let images = self.images()?.into_iter();
        Ok(images.filter(|field| !old.contains(&(field.list, &field.name, &field.reference))).collect())
    }

    /// Allows the request with a patch of whatever `edit` changes. Declare [`About::mutates`](crate::About::mutates).
    pub fn edit(&self, edit: impl FnOnce(&mut Value)) -> Result<Verdict> {
        let before: Value = self.object()?;
        let mut after = before.clone();
        edit(&mut after);
        patching(&before, &after)
    }

    /// As [`Self::edit`], through a type. Fields that the type lacks, fills in or spells differently stay as they are.
    ///
    /// The items of a list are recognised by their content, their `name` or their place. An edit that leaves that in
    /// doubt is an error if the items have fields that the type lacks.
    pub fn edit_as<T: Serialize + DeserializeOwned>(&self, edit: impl FnOnce(&mut T)) -> Result<Verdict> {
        let before: Value = self.object()?;
        patching(&before, &edit::through("the object", &before, edit)?)
    }

    /// As [`Self::edit_as`], on [`Self::pod_spec`]. An object without one is allowed unchanged.
    pub fn edit_pod_spec<T: Serialize + DeserializeOwned>(&self, edit: impl FnOnce(&mut T)) -> Result<Verdict> {
        let Some(path) = pod::path_of(&self.object_kind()?, self.object_text()?)? else { return Ok(Verdict::allow()) };
        let before: Value = self.object()?;
        let mut after = before.clone();
        let spec = path.iter().fold(&mut after, |value, key| &mut value[key]);
        *spec = edit::through("the Pod spec", spec, edit)?;
        patching(&before, &after)
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster
    }

    fn object_kind(&self) -> Result<Cow<'_, str>> {
        Ok(if self.kind().is_empty() { kind_of(self.object_text()?)?.into() } else { self.kind().into() })
    }

    fn object_text(&self) -> Result<&'a str> {
        Ok(self.fields.object.ok_or("the request has no object")?.get())
    }
}

fn patching(before: &Value, after: &Value) -> Result<Verdict> {
    let patch = json_patch::diff(before, after);
    Ok(if patch.is_empty() { Verdict::allow() } else { Verdict::allow().with_patch(serde_json::to_value(patch)?) })
}

fn optional<T: DeserializeOwned>(what: &str, value: Option<&RawValue>) -> Result<Option<T>> {
    value.map(|value| parse(what, value.get())).transpose()
}
