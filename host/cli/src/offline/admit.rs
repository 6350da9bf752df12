//! Plays the API server and the workload controllers: defaults, each webhook entry in its turn, and then the same for
//! what a workload leads to.

use std::{collections::VecDeque, sync::Arc};

use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::{Value, json};
use witgate_api::model::Point;
use witgate_evaluate::{Finding, Lane, Mutation, Pass, Review};
use witgate_manifest::{Error, Manifest, Site};
use witgate_semantics::kubernetes::{self, PLUGIN_KINDS, Plugins, text, type_of};

use super::{
    Index, Judged, Scene,
    judge::{is_request, object_of, with_failures},
    view::View,
};

pub(crate) struct ApiServer {
    scene: Scene,
    plugins: Plugins,
    export: Option<Arc<Index>>,
    /// The lanes that hold a policy, and those of them that hold a mutator.
    validating: Vec<Lane>,
    mutating: Vec<Lane>,
}

/// An object that a controller would create, and what the policies say of it.
pub(crate) struct Implied {
    pub(crate) kind: String,
    pub(crate) findings: Vec<Finding>,
}

impl ApiServer {
    pub(crate) fn new(scene: Scene, objects: &[Manifest], export: Option<Arc<Index>>) -> Self {
        let lanes = |mutating: bool| {
            let policies = || scene.policies.policies().filter(move |policy| !mutating || policy.mutates());
            Lane::ALL
                .into_iter()
                .filter(|lane| policies().any(|own| own.lane(Point::Admission) == Some(*lane)))
                .collect()
        };
        let read = objects.iter().filter(|object| PLUGIN_KINDS.contains(&(object.group(), object.kind())));
        let plugins = Plugins::new(read.map(|object| &*object.value), scene.home.as_deref().unwrap_or_default());
        Self { validating: lanes(false), mutating: lanes(true), plugins, export, scene }
    }

    /// Creates an object as `user`, or sends an AdmissionReview as it is. Also gives the object that would be stored.
    pub(crate) async fn submit(&self, manifest: &Manifest, user: &Value) -> Result<(Judged, Value), Error> {
        let object = object_of(manifest);
        let written = object.unpacked().into_owned();
        let (mutation, findings, stored) = if is_request(manifest) {
            let (mutation, findings) =
                self.admit(self.scene.review(manifest)?, &written, false, &manifest.site).await?;
            (mutation, findings, written)
        } else {
            self.create(written, user, &manifest.site).await?
        };
        Ok((Judged { object, mutation, findings }, stored))
    }

    /// What the controllers make of a stored workload, and of those objects in turn.
    pub(crate) async fn implied(&self, workload: &Value, site: &Site) -> Result<Vec<Implied>, Error> {
        let (mut implied, mut waiting) = (Vec::new(), VecDeque::from(kubernetes::children(workload)));
        while let Some(child) = waiting.pop_front() {
            let user = child.creator();
            let (_, findings, stored) = self.create(child.object, &user, site).await?;
            implied.push(Implied { kind: text(&stored["kind"]).to_owned(), findings });
            waiting.extend(kubernetes::children(&stored));
        }
        Ok(implied)
    }

    /// Also gives the object that would be stored.
    async fn create(
        &self,
        mut object: Value,
        user: &Value,
        site: &Site,
    ) -> Result<(Mutation, Vec<Finding>, Value), Error> {
        let is_namespaced = self.scene.world.namespaced(text(&object["apiVersion"]), text(&object["kind"]));
        let stated = Some(text(&object["metadata"]["namespace"])).filter(|own| !own.is_empty());
        // A null is dropped with the defaults, as a cluster-scoped object's namespace is by the API server.
        object["metadata"]["namespace"] = json!(stated.or(self.scene.home.as_deref()).filter(|_| is_namespaced));
        kubernetes::fill_defaults(&mut object);
        self.plugins.admit(&mut object);
        let (group, kind) = type_of(&object);
        let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
        let review = self.scene.request(&kubernetes::creation(&object, &plural, user), site)?;
        let (mutation, findings) = self.admit(review, &object, true, site).await?;
        let stored = mutation.object.clone().unwrap_or(object);
        Ok((mutation, findings, stored))
    }

    async fn admit(
        &self,
        mut review: Review,
        submitted: &Value,
        is_new: bool,
        site: &Site,
    ) -> Result<(Mutation, Vec<Finding>), Error> {
        let Scene { evaluator, policies, world, .. } = &self.scene;
        let world = View { files: world.clone(), export: self.export.clone(), created: is_new.then_some(submitted) };
        let pass = |lane| Pass { lane: Some(lane), ..Pass::new(Point::Admission, evaluator.limits()) };
        let (mut patched, mut early, mut unseen) = (None, Vec::new(), self.mutating.clone());
        // If anything changed after one of the cluster's entries was called, that entry is called once more.
        let again = self.mutating.iter().filter(|lane| !lane.tenant);
        for lane in self.mutating.iter().chain(again) {
            if unseen.extract_if(.., |own| own == lane).count() == 0 {
                continue;
            }
            let mutation = evaluator.mutate(policies, &review, pass(*lane), &world).await;
            early.retain(|finding: &Finding| finding.policy.lane(Point::Admission) != Some(*lane));
            early.extend(mutation.findings);
            let Some(mut object) = mutation.object else { continue };
            unseen.extend(self.mutating.iter().filter(|other| *other != lane));
            if is_new {
                kubernetes::fill_defaults(&mut object);
                let defaulted = object.clone();
                self.plugins.admit(&mut object);
                unseen.extend((object != defaulted).then_some(lane));
            }
            review = review.with_object(&object).map_err(|error| site.error("", error))?;
            patched = Some(object);
        }
        let mut findings = Vec::new();
        for lane in &self.validating {
            findings.extend(evaluator.validate(policies, &review, pass(*lane), &world).await);
        }
        let patch = patched.as_ref().map(|object| json_patch::diff(submitted, object)).unwrap_or_default();
        Ok((Mutation { object: patched, patch, findings: Vec::new() }, with_failures(findings, early)))
    }
}
