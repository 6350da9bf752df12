//! Reads the objects that a request refers to, such as the Pod of an `exec`. No guest is given the right to read them.

use serde_json::Value;
use witgate_api::model::Principal;

use crate::{Failure, Lookup, World, WorldError};

/// An object that a request refers to.
#[derive(Clone, Debug)]
pub(crate) struct Reference(Lookup);

impl Reference {
    pub(crate) fn new(api_version: &str, kind: &str, namespace: Option<&str>, name: &str) -> Self {
        Self(Lookup {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            namespace: namespace.map(str::to_owned),
            name: Some(name.to_owned()),
            label_selector: None,
        })
    }

    /// None only if it does not exist.
    pub(crate) async fn find(&self, world: &dyn World) -> Result<Option<Value>, Failure> {
        let found = world.lookup(&Principal::reader(), &self.0).await.map_err(|cause| self.failure(cause))?;
        let object = found.first().map(|json| serde_json::from_str(json)).transpose();
        object.map_err(|error| self.failure(WorldError::Refused(format!("it cannot be read: {error}"))))
    }

    pub(crate) async fn get(&self, world: &dyn World) -> Result<Value, Failure> {
        self.find(world).await?.ok_or_else(|| self.failure(WorldError::Refused("it does not exist".to_owned())))
    }

    fn failure(&self, cause: WorldError) -> Failure {
        Failure::Lookup { lookup: Box::new(self.0.clone()), cause }
    }
}
