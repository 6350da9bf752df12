//! Runs a suite's tests, and their cases each on fresh surroundings.

use std::{path::Path, sync::Arc, time::Instant};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use tokio::sync::{Mutex, MutexGuard};
use witgate_evaluate::{Evaluator, Failure, Finding};
use witgate_manifest::{Manifest, Manifests, Site};
use witgate_sandbox::Component;

use super::{
    Filter,
    assertion::{Assertion, Observed},
    compare::compare,
    report::Outcome,
    suite::{Case, Suite, Test},
};
use crate::{
    formats::{FORMATS, FormatOptions},
    offline::{self, ApiServer, BreaksSchema, Offline, Simulation, Store},
    terminal::Progress,
};

pub(super) struct Runner {
    pub(super) evaluator: Evaluator,
    options: FormatOptions,
    filter: Filter,
    trace: bool,
    progress: Progress,
    /// The evaluator has one inventory, so the cases that read it take turns.
    inventory: Mutex<()>,
    /// Keeps a module compiled from one test to the next.
    pub(super) components: Mutex<Vec<Arc<Component>>>,
}

/// A test or a case within its suite's file.
pub(super) struct Entry<'a> {
    pub(super) site: &'a Site,
    pub(super) field: String,
}

impl Entry<'_> {
    pub(super) fn below(&self, field: &str) -> String {
        format!("{}.{field}", self.field)
    }

    fn outcome(&self, name: &str, skipped: bool) -> Outcome {
        Outcome { skipped, ..Outcome::new(name, self.site.at(&self.field)) }
    }
}

impl Runner {
    pub(super) fn new(
        evaluator: Evaluator,
        options: FormatOptions,
        filter: Filter,
        trace: bool,
        progress: Progress,
    ) -> Self {
        Self { evaluator, options, filter, trace, progress, inventory: Mutex::default(), components: Mutex::default() }
    }

    pub(super) async fn suite(self: Arc<Self>, suite: Suite, site: Site) -> Outcome {
        let (start, mut outcome) = (Instant::now(), Outcome::new(&site.file().to_string(), site.clone()));
        for (index, test) in suite.tests.iter().enumerate().filter(|_| !suite.skip) {
            let ran = self.test(test, Entry { site: &site, field: format!("tests[{index}]") }).await;
            self.progress.advance(test.cases.len() - ran.parts.len());
            outcome.parts.push(ran);
        }
        Outcome { took: start.elapsed(), skipped: suite.skip, ..outcome }
    }

    async fn test(&self, test: &Test, entry: Entry<'_>) -> Outcome {
        let (start, mut outcome) =
            (Instant::now(), entry.outcome(&test.name, test.skip || !self.filter.takes_test(test)));
        if outcome.skipped {
            return outcome;
        }
        match (self.load(test, &entry).await, test.invalid) {
            (Ok(loaded), false) => {
                for (index, case) in test.cases.iter().enumerate() {
                    let entry = Entry { site: entry.site, field: entry.below(&format!("cases[{index}]")) };
                    outcome.parts.push(self.case(&loaded, test, case, entry).await);
                    self.progress.advance(1);
                }
            }
            (Ok(_), true) => outcome.error = Some(anyhow!("the test expects the schema to refuse its parameters")),
            (Err(error), true) if error.is::<BreaksSchema>() => {}
            (Err(error), _) => outcome.error = Some(error),
        }
        Outcome { took: start.elapsed(), ..outcome }
    }

    async fn load(&self, test: &Test, entry: &Entry<'_>) -> anyhow::Result<Offline> {
        let mut files: Manifests =
            test.files().map(|(field, path)| self.read(entry, field, path)).collect::<anyhow::Result<_>>()?;
        match (&test.module, &test.parameters) {
            (Some(path), _) => files.objects.push(self.bind(path, test, entry).await?),
            (None, Some(_)) => bail!(entry.site.error(&entry.below("parameters"), "parameters go with a module")),
            (None, None) => {}
        }
        let loaded = Offline::load_without_inventory(&self.evaluator, files, self.options.clone()).await?;
        if loaded.manifests.is_empty() {
            let advice = "name a module, a policy, or a template and a constraint";
            bail!(entry.site.error(&entry.field, format!("found nothing to test; {advice}")));
        }
        Ok(loaded)
    }

    fn read(&self, entry: &Entry, field: &str, path: &Path) -> anyhow::Result<Manifests> {
        let file = entry.site.open(&entry.below(field), path, self.evaluator.limits())?;
        let mut manifests = if field == "object" { file.sample(&FORMATS)? } else { file.manifests(&FORMATS)? };
        ensure!(field == "result" || !manifests.objects.is_empty(), "{file} holds no object");
        manifests.warnings.drain(..).for_each(|warning| offline::warn(&warning));
        Ok(manifests)
    }

    /// `given` is a path, or the objects themselves.
    fn objects(&self, entry: &Entry, field: &str, given: &Value) -> anyhow::Result<Vec<Manifest>> {
        match given {
            Value::String(path) => Ok(self.read(entry, field, Path::new(path))?.objects),
            inline => Ok(entry.site.at(&entry.below(field)).manifests(&FORMATS, inline.clone())?),
        }
    }

    async fn case(&self, loaded: &Offline, test: &Test, case: &Case, entry: Entry<'_>) -> Outcome {
        let mut outcome = entry.outcome(&case.name, case.skip || !self.filter.takes_case(&test.name, &case.name));
        if outcome.skipped {
            return outcome;
        }
        let start = Instant::now();
        let error = self.check(loaded, test, case, &entry, &mut outcome).await.err();
        Outcome { error, took: start.elapsed(), ..outcome }
    }

    async fn check(
        &self,
        loaded: &Offline,
        test: &Test,
        case: &Case,
        entry: &Entry<'_>,
        outcome: &mut Outcome,
    ) -> anyhow::Result<()> {
        let given = case.object.as_ref().filter(|object| *object != "");
        let Some(given) = given.filter(|_| !case.assertions.is_empty() || case.result.is_some()) else {
            bail!(entry.site.error(&entry.field, "a case needs an object, and assertions or a result"));
        };
        let [object] = <[Manifest; 1]>::try_from(self.objects(entry, "object", given)?).map_err(|all| {
            anyhow!("{} holds {} objects, and a case takes one", given.as_str().unwrap_or("object"), all.len())
        })?;
        let mut inventory = Vec::new();
        for (index, given) in case.inventory.iter().enumerate() {
            let objects = self.objects(entry, &format!("inventory[{index}]"), given)?;
            inventory.extend(objects.into_iter().map(|object| object.value));
        }
        let _turn = if loaded.reads_inventory() { Some(self.hold_inventory(&inventory).await) } else { None };
        let (store, conventions) =
            (Store::new(inventory, None), Simulation::of_gator(home(loaded)).without_workloads());
        let server = ApiServer::new(&self.evaluator, loaded.policies.clone(), store.clone(), conventions);
        let judged = server.submit(&object).await?;
        outcome.log = judged.findings.iter().map(|finding| finding.log.as_str()).collect();
        outcome.trace = self.trace.then(|| judged.trace(&judged.findings));
        let mut messages = messages(case, &judged.findings)?;

        let asks_for_objects = case.assertions.iter().any(Assertion::is_about_rendering);
        ensure!(!asks_for_objects || !loaded.templates.is_empty(), "the test has no template to render");
        let mut rendered = Vec::new();
        if asks_for_objects || case.result.is_some() || loaded.policies.policies().next().is_none() {
            let subject = store.files.as_stored(&object.value.unpacked(), home(loaded).unwrap_or("default"));
            // A bare module has no `forEach`.
            for template in
                loaded.templates.iter().filter(|template| test.module.is_some() || template.selects(&subject))
            {
                let made = self.evaluator.render(template, &subject, &*store.files).await;
                outcome.log.push_str(&made.log);
                match made.objects {
                    Ok(objects) => rendered.extend(objects),
                    Err(error) if case.expects(&error.to_string()) => messages.push(error.to_string()),
                    Err(error) => bail!(loaded.locate_failure(template, &subject, &error)),
                }
            }
        }
        let mutated = judged.mutation.object.as_ref().unwrap_or(&judged.object);
        let observed = Observed { messages: &messages, original: &judged.object, mutated, rendered: &rendered };
        case.assertions.iter().try_for_each(|assertion| assertion.check(&observed))?;

        let Some(path) = &case.result else { return Ok(()) };
        let actual = if loaded.templates.is_empty() { std::slice::from_ref(mutated) } else { &rendered };
        let expected = self.read(entry, "result", path)?.objects;
        compare(&expected, actual).with_context(|| format!("the result is not that of {}", path.display()))
    }

    async fn hold_inventory(&self, objects: &[witgate_semantics::Packed]) -> MutexGuard<'_, ()> {
        let turn = self.inventory.lock().await;
        self.evaluator.synced_data().clear();
        objects.iter().for_each(|object| self.evaluator.synced_data().put(object));
        turn
    }
}

/// Where an object that names no namespace is. In gator's suites it is in none, and so passes any test of one.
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
