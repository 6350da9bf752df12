//! A template's input.

use serde::de::DeserializeOwned;

use crate::{
    Cluster, Metadata, Result,
    json::{kind_of, parse},
    pod,
};

/// The object that a template renders for, such as a Namespace.
pub struct Subject<'a> {
    text: &'a str,
    metadata: Metadata,
    cluster: &'a Cluster,
}

impl<'a> Subject<'a> {
    pub(crate) fn new(text: &'a str, cluster: &'a Cluster) -> Result<Self> {
        Ok(Self { text, metadata: Metadata::of(text)?, cluster })
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The whole object, as raw JSON or any other type that deserializes.
    pub fn object<T: DeserializeOwned>(&self) -> Result<T> {
        parse("the subject", self.text)
    }

    /// As [`Request::pod_spec`](crate::Request::pod_spec).
    pub fn pod_spec<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        pod::spec_of(&kind_of(self.text)?, self.text)
    }

    /// As [`Request::pod_template`](crate::Request::pod_template).
    pub fn pod_template<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        pod::template_of(&kind_of(self.text)?, self.text)
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster
    }
}
