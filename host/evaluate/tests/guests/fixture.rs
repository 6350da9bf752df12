//! An evaluator with some policies, and short ways to write those.

use std::sync::Arc;

use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Owner, Point, Source},
    resources::{PolicySpec, TemplateSpec},
};
use witgate_evaluate::{
    Code, EvalOptions, Evaluator, Files, Finding, LoadError, LoadedPolicy, Mutation, PolicySet, Review, Waiver,
};
use witgate_limits::Limits;

pub(crate) struct Fixture {
    pub(crate) evaluator: Evaluator,
    pub(crate) policies: Vec<Arc<LoadedPolicy>>,
    pub(crate) waivers: Vec<Waiver>,
    pub(crate) world: Files,
}

/// `name` is the cluster's, and `namespace/name` a tenant's.
fn id(path: &str, kind: &str) -> Id {
    match path.split_once('/') {
        Some((namespace, name)) => Id { kind: kind.into(), namespace: Some(namespace.into()), name: name.into() },
        None => Id { kind: format!("Cluster{kind}"), namespace: None, name: path.into() },
    }
}

impl Fixture {
    pub(crate) fn new(limits: &[&str]) -> Self {
        let settings: Vec<_> = limits.iter().map(|setting| setting.parse().expect("a setting")).collect();
        let sandbox = witgate_test_guests::sandbox(Limits::with(&settings).expect("valid limits"));
        let evaluator = Evaluator::new(sandbox, witgate_embedded::ENGINES, witgate_embedded::LIBRARY);
        Self { evaluator, policies: Vec::new(), waivers: Vec::new(), world: Files::default() }
    }

    async fn code(&self, source: &Source) -> Result<Code, LoadError> {
        Ok(match source {
            Source::Inline(program) => Code::Inline(program.clone()),
            Source::File(name) => {
                let bytes = witgate_test_guests::bytes(&name.to_string_lossy());
                Code::Component(self.evaluator.compile(&Owner::Cluster, bytes).await?)
            }
            other => panic!("no code for {other:?}"),
        })
    }

    pub(crate) async fn try_add(&mut self, path: &str, spec: Value) -> Result<(), String> {
        let spec: PolicySpec = serde_json::from_value(spec).expect("a policy's spec");
        let policy = spec.to_model(id(path, "WasmPolicy")).map_err(|error| error.to_string())?;
        let code = self.code(&policy.source).await.map_err(|error| error.to_string())?;
        self.policies.push(self.evaluator.load_policy(policy, code).await.map_err(|error| error.to_string())?);
        Ok(())
    }

    pub(crate) async fn add(&mut self, path: &str, spec: Value) {
        self.try_add(path, spec).await.expect("the policy loads");
    }

    pub(crate) fn set(&self) -> PolicySet {
        PolicySet::new(self.policies.clone(), self.waivers.clone(), Arc::default())
    }

    pub(crate) fn options(&self) -> EvalOptions {
        EvalOptions::new(Point::Admission, self.evaluator.limits())
    }

    pub(crate) async fn findings(&self, review: &Review) -> Vec<Finding> {
        self.evaluator.validate(&self.set(), review, self.options(), &self.world).await
    }

    /// `policy: message` for all that is not waived.
    pub(crate) async fn judge(&self, review: &Review) -> Vec<String> {
        lines(&self.findings(review).await)
    }

    pub(crate) async fn mutate(&self, review: &Review) -> Mutation {
        self.evaluator.mutate(&self.set(), review, self.options(), &self.world).await
    }

    pub(crate) async fn render(&self, path: &str, spec: Value, subject: &Value) -> Result<Vec<Value>, String> {
        let spec: TemplateSpec = serde_json::from_value(spec).expect("a template's spec");
        let template = spec.to_model(id(path, "WasmTemplate")).map_err(|error| error.to_string())?;
        let code = self.code(&template.source).await.map_err(|error| error.to_string())?;
        let template = self.evaluator.load_template(template, code).await.map_err(|error| error.to_string())?;
        self.evaluator.render(&template, subject, &self.world).await.objects.map_err(|error| error.to_string())
    }
}

pub(crate) fn lines(findings: &[Finding]) -> Vec<String> {
    let effective = findings.iter().filter(|finding| finding.waiver.is_none());
    effective.flat_map(|one| one.messages().map(|text| format!("{}: {text}", one.policy.id().name))).collect()
}

/// A spec with Rego whose one rule has this body, which sets `msg`.
pub(crate) fn rego(body: &str) -> Value {
    json!({"source": {"rego": format!("package p\nviolation[{{\"msg\": msg}}] {{\n{body}\n}}")}})
}

/// A spec that denies all it matches.
pub(crate) fn denying(matches: Value) -> Value {
    with(rego(r#"msg := "no""#), "match", matches)
}

pub(crate) fn guest(name: &str, parameters: Value) -> Value {
    json!({"source": {"file": name}, "parameters": parameters})
}

pub(crate) fn with(mut object: Value, field: &str, value: Value) -> Value {
    object[field] = value;
    object
}

pub(crate) fn object(kind: &str, namespace: &str, name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace, "labels": labels}})
}

pub(crate) fn pod(namespace: &str) -> Value {
    object("Pod", namespace, "web", json!({"tier": "web"}))
}

pub(crate) fn create(object: &Value) -> Review {
    request(json!({"operation": "CREATE", "object": object}))
}

pub(crate) fn request(request: Value) -> Review {
    Review::from_request(&request.to_string()).expect("a request")
}
