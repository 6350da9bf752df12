//! One object: what is stored, and which revision of it is in force.

use std::{sync::Arc, time::Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use witgate_evaluate::LoadedPolicy;

use super::status::{POD_ID, Reported};
use crate::{
    Setup,
    definitions::{self, Served},
    id_of, items,
    kinds::Role,
    metrics::Metrics,
    reading::{Fault, Meaning, Reader, Template},
    text,
};

pub(super) struct Entry {
    pub(super) role: Role,
    pub(super) served: Arc<Served>,
    pub(super) object: Arc<Value>,
    /// For a Constraint, the revision of its template that it was last read by.
    pub(super) basis: Option<Arc<Template>>,
    pub(super) in_force: Option<Revision>,
    /// Why the stored revision is not the one in force.
    pub(super) fault: Option<Fault>,
    stand_in: Option<Arc<LoadedPolicy>>,
    /// What was last contributed in its name.
    pub(super) serving: Option<Arc<LoadedPolicy>>,
    pub(super) reported: Option<Reported>,
}

pub(super) struct Revision {
    pub(super) source: LastGood,
    pub(super) meaning: Meaning,
    /// For a template.
    pub(super) crd: Option<Arc<Value>>,
}

/// A spec that has loaded. The status holds it, so that it outlives a restart.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LastGood {
    pub(super) generation: i64,
    /// As JSON.
    spec: String,
}

impl Entry {
    pub(super) fn new(role: Role, served: Arc<Served>) -> Self {
        let object = Arc::default();
        Self {
            role,
            served,
            object,
            basis: None,
            in_force: None,
            fault: None,
            stand_in: None,
            serving: None,
            reported: None,
        }
    }

    pub(super) async fn update(
        &mut self,
        object: Arc<Value>,
        template: Option<Arc<Template>>,
        reader: Reader<'_>,
        metrics: &Metrics,
    ) {
        let parts = ["/spec", "/metadata/generation", "/metadata/labels", "/metadata/annotations"];
        let is_same = Arc::ptr_eq(&self.object, &object)
            || parts.iter().all(|part| self.object.pointer(part) == object.pointer(part));
        let is_same = is_same && self.basis.as_ref().map(Arc::as_ptr) == template.as_ref().map(Arc::as_ptr);
        (self.object, self.basis) = (object, template);
        if is_same && !self.may_recover() {
            return;
        }
        let (began, generation) = (Instant::now(), self.object["metadata"]["generation"].as_i64().unwrap_or_default());
        let loaded = self.load(LastGood { generation, spec: self.object["spec"].to_string() }, reader).await;
        metrics.count_load(self.role, loaded.is_ok(), began.elapsed());
        let fault = match loaded {
            Ok(revision) => return (self.in_force, self.fault, self.stand_in) = (Some(revision), None, None),
            Err(fault) => fault,
        };
        tracing::warn!(object = %id_of(&self.object), cause = fault.message, "cannot load one of Gatekeeper's objects");
        // The lease holder may have loaded a later revision, which may deny what the one here admits.
        if let Some(named) = self.last_good().filter(|_| self.role == Role::Constraint && fault.transient) {
            self.in_force.take_if(|revision| revision.source.generation < named.generation);
        }
        // After a change of its template, a Constraint's last good spec is tried with the new code.
        if let Some(last_good) =
            self.in_force.as_ref().map(|revision| revision.source.clone()).or_else(|| self.last_good())
            && let Ok(revision) = self.load(last_good, reader).await
        {
            self.in_force = Some(revision);
        }
        let needs_stand_in = self.role == Role::Constraint && self.in_force.is_none();
        self.stand_in = needs_stand_in.then(|| reader.stand_in(&self.object, self.basis.as_deref(), &fault));
        self.fault = Some(fault);
    }

    async fn load(&self, source: LastGood, reader: Reader<'_>) -> Result<Revision, Fault> {
        let mut object = Value::clone(&self.object);
        object["spec"] = serde_json::from_str(&source.spec).unwrap_or_else(|_| source.spec.as_str().into());
        self.basis.iter().for_each(|template| template.model.prune(&mut object));
        let meaning = reader.read(self.role, &object, self.basis.as_deref()).await?;
        let crd = match &meaning {
            Meaning::Template(own) => Some(Arc::new(definitions::of_template(&own.model, &object, source.generation))),
            _ => None,
        };
        Ok(Revision { source, meaning, crd })
    }

    /// As the stored status has it.
    pub(super) fn last_good(&self) -> Option<LastGood> {
        let own = items(&self.object["status"]["byPod"]).find(|pod| pod["id"] == POD_ID)?;
        LastGood::deserialize(&own["lastGood"]).ok()
    }

    pub(super) fn may_recover(&self) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.transient)
    }

    pub(super) fn meaning(&self) -> Option<&Meaning> {
        self.in_force.as_ref().map(|revision| &revision.meaning)
    }

    pub(super) fn template(&self) -> Option<&Arc<Template>> {
        if let Some(Meaning::Template(template)) = self.meaning() { Some(template) } else { None }
    }

    /// What should judge requests in its name.
    pub(super) fn candidate(&self) -> Option<&Arc<LoadedPolicy>> {
        if let Some(Meaning::Policy(policy)) = self.meaning() { Some(policy) } else { self.stand_in.as_ref() }
    }

    /// Why a Config has no effect where it is.
    pub(super) fn misplacement(&self, setup: &Setup) -> Option<String> {
        let namespace = (self.role == Role::Config).then(|| text(&self.object, "/metadata/namespace"))?;
        setup.options.misplaced_config(namespace, &setup.services.namespace)
    }
}
