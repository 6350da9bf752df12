//! What a guest says about itself.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Deserialize;

use crate::{
    Operation,
    export::types::{Description, GroupKind},
    json::print,
    registry,
};

const WORKLOADS: [(&str, &str); 8] = [
    ("", "Pod"),
    ("", "ReplicationController"),
    ("apps", "DaemonSet"),
    ("apps", "Deployment"),
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
    ("batch", "CronJob"),
    ("batch", "Job"),
];

/// The parameters of a guest that takes none.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoParameters {}

/// A guest's description. The schema of its parameters is added from their type.
#[derive(Clone, Debug)]
#[must_use]
pub struct About {
    description: Description,
    operations: Vec<Operation>,
}

impl About {
    /// `summary` is one line for people.
    pub fn new(summary: impl Into<String>) -> Self {
        let summary = summary.into();
        let description =
            Description { summary, kinds: Vec::new(), parameters_schema: None, mutates: false, reads: Vec::new() };
        Self { description, operations: Vec::new() }
    }

    /// Adds a kind that it judges or renders for, unless its resource says otherwise. The core group is `""`.
    pub fn kind(mut self, group: &str, kind: &str) -> Self {
        self.description.kinds.push(GroupKind { group: group.into(), kind: kind.into() });
        self
    }

    /// Adds Pods and every built-in kind that makes them.
    pub fn workloads(self) -> Self {
        WORKLOADS.iter().fold(self, |about, (group, kind)| about.kind(group, kind))
    }

    /// The operations that a policy judges unless its resource says otherwise, in place of creations and updates.
    pub fn operations(self, operations: &[Operation]) -> Self {
        Self { operations: operations.to_vec(), ..self }
    }

    /// Adds a kind that it may look up. `*` stands for any group or kind.
    pub fn reads(mut self, group: &str, kind: &str) -> Self {
        self.description.reads.push(GroupKind { group: group.into(), kind: kind.into() });
        self
    }

    /// Lets it look up images and their signatures.
    pub fn reads_images(self) -> Self {
        self.reads(registry::GROUP, "*")
    }

    /// Lets a policy return a patch.
    pub fn mutates(mut self) -> Self {
        self.description.mutates = true;
        self
    }

    pub(crate) fn with_parameters<P: JsonSchema>(self) -> Description {
        let settings = SchemaSettings::draft2020_12().with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        });
        let mut schema = settings.into_generator().into_root_schema_for::<P>();
        if !self.operations.is_empty() {
            schema.insert("x-witgate-operations".to_owned(), serde_json::json!(self.operations));
        }
        Description { parameters_schema: Some(print(schema.as_value())), ..self.description }
    }
}
