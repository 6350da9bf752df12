//! Runs a suite's tests, and their cases. Each case sees only its own objects.

use std::{path::Path, sync::Arc, time::Instant};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use witgate_api::{GROUP, model::Owner};
use witgate_evaluate::{Evaluator, Failure, Finding, LoadedTemplate};
use witgate_manifest::{Manifest, Manifests, Site};
use witgate_sandbox::{Component, GuestKind};
use witgate_semantics::names::is_subdomain;

use super::{
    Filter, TestResult,
    assertion::{Assertion, Observed, compare},
    suite::{Case, Suite, Test},
};
use crate::{
    formats::{FORMATS, FormatOptions},
    offline::{self, ApiServer, BreaksSchema, ClusterSettings, FileStore, Offline, Purpose, Simulation},
    project::{Finder, module_name},
    terminal::Progress,
};

pub(super) struct Runner {
    pub(super) evaluator: Evaluator,
    pub(super) options: FormatOptions,
    pub(super) filter: Filter,
    pub(super) trace: bool,
    pub(super) progress: Progress,
    /// The evaluator has one inventory, so the cases that read it take turns.
    pub(super) inventory: Mutex<()>,
    /// Keeps a module compiled from one test to the next.
    pub(super) components: Mutex<Vec<Arc<Component>>>,
}

impl Runner {
    pub(super) async fn suite(self: Arc<Self>, suite: Suite, site: Site) -> TestResult {
        let start = Instant::now();
        let mut result = TestResult::new(&site.file().to_string(), site.clone(), suite.skip);
        for (index, test) in suite.tests.iter().enumerate().filter(|_| !suite.skip) {
            let ran = self.test(test, &site.at(&format!("tests[{index}]"))).await;
            self.progress.advance(test.cases.len() - ran.parts.len());
            result.parts.push(ran);
        }
        TestResult { took: start.elapsed(), ..result }
    }

    async fn test(&self, test: &Test, site: &Site) -> TestResult {
        let start = Instant::now();
        let mut result = TestResult::new(&test.name, site.clone(), test.skip || !self.filter.selects_test(test));
        if result.skipped {
            return result;
        }
        match (self.load(test, site).await, test.invalid) {
            (Ok(loaded), false) => {
                for (index, case) in test.cases.iter().enumerate() {
                    let site = site.at(&format!("cases[{index}]"));
                    let skipped = case.skip || !self.filter.selects_case(&test.name, &case.name);
                    let mut part = TestResult::new(&case.name, site, skipped);
                    if !skipped {
                        let start = Instant::now();
                        part.error = self.check(&loaded, test, case, &mut part).await.err();
                        part.took = start.elapsed();
                    }
                    result.parts.push(part);
                    self.progress.advance(1);
                }
            }
            (Ok(_), true) => result.error = Some(anyhow!("the test expects the schema to refuse its parameters")),
            (Err(error), true) if error.is::<BreaksSchema>() => {}
            (Err(error), _) => result.error = Some(error),
        }
        TestResult { took: start.elapsed(), ..result }
    }

    async fn load(&self, test: &Test, site: &Site) -> anyhow::Result<Offline> {
        let mut files: Manifests =
            test.files().map(|(field, path)| self.read(site, field, path)).collect::<anyhow::Result<_>>()?;
        match (&test.module, &test.library) {
            (Some(_), Some(_)) => bail!(site.error("library", "a test has a module or a library, not both")),
            (Some(path), None) => files.objects.push(self.resource_for_module(path, test, site).await?),
            (None, Some(name)) => {
                let module = self.evaluator.library_module(&Owner::Cluster, name).await;
                let world = module.map_err(|error| site.error("library", error))?.kind();
                files.objects.push(resource(world, name, json!({"library": name}), test, site));
            }
            (None, None) => ensure!(test.parameters.is_none(), site.error("parameters", "parameters go with a module")),
        }
        let loaded =
            Offline::load(&self.evaluator, files, self.options.clone(), Purpose::Suite, ClusterSettings::default())
                .await?;
        if loaded.manifests.is_empty() {
            let advice = "name a module, a policy, or a template and a constraint";
            bail!(site.error("", format!("found nothing to test; {advice}")));
        }
        Ok(loaded)
    }

    /// Makes the policy or template that would run a test's `module`.
    async fn resource_for_module(&self, path: &Path, test: &Test, site: &Site) -> anyhow::Result<Manifest> {
        let whole = site.file().directory().join(path);
        let finder = Finder { evaluator: &self.evaluator, confined_by: Some((site, "module")) };
        let compiled = self.evaluator.compile(&Owner::Cluster, finder.find(&whole, site, "module").await?.bytes).await;
        let component = compiled.map_err(|error| site.error("module", error))?;
        let world = component.kind();
        self.components.lock().await.push(component);
        Ok(resource(world, &module_name(&whole), json!({"file": path}), test, site))
    }

    fn read(&self, site: &Site, field: &str, path: &Path) -> anyhow::Result<Manifests> {
        let file = site.open(field, path, self.evaluator.limits())?;
        let mut manifests = if field == "object" { file.sample(&FORMATS)? } else { file.manifests(&FORMATS)? };
        ensure!(field == "result" || !manifests.objects.is_empty(), "{file} holds no object");
        manifests.warnings.drain(..).for_each(|warning| offline::warn(&warning));
        Ok(manifests)
    }

    /// `given` is a path, or the objects themselves.
    fn objects(&self, site: &Site, field: &str, given: &Value) -> anyhow::Result<Vec<Manifest>> {
        match given {
            Value::String(path) => Ok(self.read(site, field, Path::new(path))?.objects),
            inline => Ok(site.at(field).manifests(&FORMATS, inline.clone())?),
        }
    }

    /// Runs a case, and adds its log and its trace to `result`.
    async fn check(&self, loaded: &Offline, test: &Test, case: &Case, result: &mut TestResult) -> anyhow::Result<()> {
        let site = &result.site;
        let given = case.object.as_ref().filter(|object| *object != "");
        let Some(given) = given.filter(|_| !case.assertions.is_empty() || case.result.is_some()) else {
            bail!(site.error("", "a case needs an object, and assertions or a result"));
        };
        let [object] = <[Manifest; 1]>::try_from(self.objects(site, "object", given)?).map_err(|all| {
            anyhow!("{} holds {} objects, and a case takes one", given.as_str().unwrap_or("object"), all.len())
        })?;
        let mut inventory = Vec::new();
        for (index, given) in case.inventory.iter().enumerate() {
            let objects = self.objects(site, &format!("inventory[{index}]"), given)?;
            inventory.extend(objects.into_iter().map(|object| object.value));
        }
        let turn = if loaded.reads_inventory() { Some(self.inventory.lock().await) } else { None };
        if turn.is_some() {
            self.evaluator.synced_data().clear();
            for object in &inventory {
                offline::add_to_inventory(self.evaluator.synced_data(), object);
            }
        }
        let store = FileStore::new(inventory, None);
        let simulation = Simulation::of_gator(home(loaded)).without_workloads();
        let server = ApiServer::new(&self.evaluator, loaded.policies.clone(), store.clone(), simulation);
        let submitted = server.submit(&object).await?;
        result.log = submitted.findings.iter().map(|finding| finding.log.as_str()).collect();
        result.trace = self.trace.then(|| submitted.trace(&submitted.findings));
        let mut messages = messages(case, &submitted.findings)?;

        let asks_for_objects = case.assertions.iter().any(Assertion::is_about_rendering);
        ensure!(!asks_for_objects || !loaded.templates.is_empty(), "the test has no template to render");
        let mut rendered = Vec::new();
        if asks_for_objects || case.result.is_some() || loaded.policies.policies().next().is_none() {
            object.check_size("render, or compare with a result")?;
            let subject = store.files.as_stored(&object.value.unpacked(), home(loaded).unwrap_or("default"));
            // A bare module has no `forEach`.
            let is_bare = test.module.is_some() || test.library.is_some();
            let selects = |template: &&Arc<LoadedTemplate>| is_bare || template.selects(&subject);
            for template in loaded.templates.iter().filter(selects) {
                let made = self.evaluator.render(template, &subject, &*store.files).await;
                result.log.push_str(&made.log);
                match made.objects {
                    Ok(objects) => rendered.extend(objects),
                    Err(error) if case.expects(&error.to_string()) => messages.push(error.to_string()),
                    Err(error) => bail!(loaded.locate_failure(template, &subject, &error)),
                }
            }
        }
        if case.assertions.iter().any(Assertion::is_about_mutation) {
            object.check_size("compare with a patch or a mutated object")?;
        }
        let original = &*submitted.object.outline();
        let mutated = submitted.mutation.object.as_ref().unwrap_or(original);
        let observed = Observed { messages: &messages, original, mutated, rendered: &rendered };
        case.assertions.iter().try_for_each(|assertion| assertion.check(&observed))?;

        let Some(path) = &case.result else { return Ok(()) };
        let actual = if loaded.templates.is_empty() { std::slice::from_ref(mutated) } else { &rendered };
        let expected = self.read(site, "result", path)?.objects;
        expected.iter().try_for_each(|object| object.check_size("compare with a result"))?;
        compare(&expected, actual).with_context(|| format!("the result is not that of {}", path.display()))
    }
}

fn resource(world: GuestKind, name: &str, source: Value, test: &Test, site: &Site) -> Manifest {
    let resource = json!({
        "apiVersion": format!("{GROUP}/v1alpha1"),
        "kind": if world == GuestKind::Policy { "ClusterWasmPolicy" } else { "ClusterWasmTemplate" },
        "metadata": {"name": if is_subdomain(name) { name } else { "module" }},
        "spec": {"source": source, "parameters": test.parameters},
    });
    Manifest { value: resource.into(), site: site.clone() }
}

/// The namespace of an object that names none. In gator's suites it has none, and so matches any list of namespaces.
fn home(loaded: &Offline) -> Option<&str> {
    let tenant = loaded.manifests.keys().filter_map(|id| id.namespace.as_deref()).min();
    let has_constraint =
        loaded.manifests.values().any(|manifest| manifest.group() == witgate_gatekeeper::translate::CONSTRAINTS_GROUP);
    tenant.or((!has_constraint).then_some("default"))
}

fn messages(case: &Case, findings: &[Finding]) -> anyhow::Result<Vec<String>> {
    let mut messages = Vec::new();
    for finding in findings.iter().filter(|finding| finding.waiver.is_none()) {
        messages.extend(finding.messages().map(String::from));
        // A crash must not satisfy `violations: yes`. Gatekeeper's suites do count the errors that Gatekeeper has.
        let is_usual = !finding.policy.policy().conventions.reports_errors_as_failures
            && matches!(finding.error, Some(Failure::Reported(_) | Failure::Match(_)));
        if let Some(failure) = messages.last().filter(|_| finding.error.is_some() && !is_usual) {
            ensure!(case.expects(failure), "{}: {failure}", finding.policy.id());
        }
    }
    messages.sort();
    Ok(messages)
}
