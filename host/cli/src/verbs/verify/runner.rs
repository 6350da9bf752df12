//! Runs a suite's tests, and their cases each on fresh surroundings.

use std::{path::Path, sync::Arc, time::Instant};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use tokio::sync::{Mutex, MutexGuard};
use witgate_api::model::Origin;
use witgate_compat::Engines;
use witgate_evaluate::{Evaluator, Failure, Files, Finding};
use witgate_manifest::{Manifest, Manifests, Site};

use super::{
    Filter,
    report::Outcome,
    suite::{Case, Suite, Test},
};
use crate::offline::{self, BreaksSchema, Offline, Scene, describe};

/// Differences from an expected result that are listed.
const DIFFERENCES: usize = 10;

pub(super) struct Runner {
    evaluator: Evaluator,
    engines: Engines,
    filter: Filter,
    trace: bool,
    /// The evaluator has one inventory, so the cases that read it take turns.
    inventory: Mutex<()>,
}

/// A test or a case within its suite's file.
struct Place<'a> {
    site: &'a Site,
    field: String,
}

impl Runner {
    pub(super) fn new(evaluator: Evaluator, engines: Engines, filter: Filter, trace: bool) -> Self {
        Self { evaluator, engines, filter, trace, inventory: Mutex::default() }
    }

    pub(super) async fn suite(self: Arc<Self>, suite: Suite, site: Site) -> Outcome {
        let (start, mut outcome) = (Instant::now(), Outcome { name: site.file().to_string(), ..Outcome::default() });
        for (index, test) in suite.tests.iter().enumerate().filter(|_| !suite.skip) {
            outcome.parts.push(self.test(test, Place { site: &site, field: format!("tests[{index}]") }).await);
        }
        Outcome { took: start.elapsed(), ..outcome }
    }

    async fn test(&self, test: &Test, place: Place<'_>) -> Outcome {
        if test.skip || !self.filter.takes_test(test) {
            return Outcome::skipped(&test.name);
        }
        let (start, mut outcome) = (Instant::now(), Outcome { name: test.name.clone(), ..Outcome::default() });
        match (self.load(test, &place).await, test.invalid) {
            (Ok(loaded), false) => {
                for (index, case) in test.cases.iter().enumerate() {
                    let place = Place { site: place.site, field: format!("{}.cases[{index}]", place.field) };
                    outcome.parts.push(self.case(&loaded, test, case, place).await);
                }
            }
            (Ok(_), true) => outcome.error = Some(anyhow!("the test expects the schema to refuse its parameters")),
            (Err(error), true) if error.is::<BreaksSchema>() => {}
            (Err(error), _) => outcome.error = Some(error),
        }
        Outcome { took: start.elapsed(), ..outcome }
    }

    async fn load(&self, test: &Test, place: &Place<'_>) -> anyhow::Result<Offline> {
        let files = test.files().map(|(field, path)| self.read(place, field, path)).collect::<anyhow::Result<_>>()?;
        let loaded = Offline::load_without_inventory(&self.evaluator, files, self.engines).await?;
        if loaded.manifests.is_empty() {
            bail!(
                place.site.error(&place.field, "found nothing to test; name a template and a constraint, or a policy")
            );
        }
        Ok(loaded)
    }

    fn read(&self, place: &Place, field: &str, path: &Path) -> anyhow::Result<Manifests> {
        let file = place.site.open(&format!("{}.{field}", place.field), path, self.evaluator.limits())?;
        let mut manifests = file.manifests()?;
        ensure!(field == "result" || !manifests.objects.is_empty(), "{file} holds no object");
        manifests.warnings.drain(..).for_each(|warning| offline::warn(&warning));
        Ok(manifests)
    }

    async fn case(&self, loaded: &Offline, test: &Test, case: &Case, place: Place<'_>) -> Outcome {
        if case.skip || !self.filter.takes_case(&test.name, &case.name) {
            return Outcome::skipped(&case.name);
        }
        let (start, mut outcome) = (Instant::now(), Outcome { name: case.name.clone(), ..Outcome::default() });
        let error = self.check(loaded, case, &place, &mut outcome).await.err();
        Outcome { error, took: start.elapsed(), ..outcome }
    }

    async fn check(
        &self,
        loaded: &Offline,
        case: &Case,
        place: &Place<'_>,
        outcome: &mut Outcome,
    ) -> anyhow::Result<()> {
        if case.object.as_os_str().is_empty() || case.assertions.is_empty() && case.result.is_none() {
            bail!(place.site.error(&place.field, "a case needs an object, and assertions or a result"));
        }
        let [object] = <[Manifest; 1]>::try_from(self.read(place, "object", &case.object)?.objects)
            .map_err(|all| anyhow!("{} holds {} objects, and a case takes one", case.object.display(), all.len()))?;
        let mut inventory = Vec::new();
        for (index, path) in case.inventory.iter().enumerate() {
            let objects = self.read(place, &format!("inventory[{index}]"), path)?.objects;
            inventory.extend(objects.into_iter().map(|object| object.value));
        }
        let _turn = if loaded.reads_inventory() { Some(self.hold_inventory(&inventory).await) } else { None };
        let scene = Scene {
            evaluator: self.evaluator.clone(),
            policies: loaded.policies.clone(),
            world: Arc::new(Files::new(inventory)),
            home: home(loaded).map(Arc::from),
        };
        let judged = scene.judge(&object).await?;
        outcome.log = judged.findings.iter().map(|finding| finding.log.as_str()).collect();
        outcome.trace = self.trace.then(|| judged.trace());
        check_findings(case, &judged.findings)?;

        let Some(path) = &case.result else { return Ok(()) };
        let actual = if loaded.templates.is_empty() {
            vec![judged.mutation.object.unwrap_or_else(|| Value::clone(&judged.object))]
        } else {
            render(loaded, &scene, object, &mut outcome.log).await?
        };
        let expected = self.read(place, "result", path)?.objects;
        compare(&expected, &actual).with_context(|| format!("the result is not that of {}", path.display()))
    }

    async fn hold_inventory(&self, objects: &[Arc<Value>]) -> MutexGuard<'_, ()> {
        let turn = self.inventory.lock().await;
        self.evaluator.inventory().clear();
        objects.iter().for_each(|object| self.evaluator.inventory().put(object));
        turn
    }
}

/// Where an object that names no namespace is. In gator's suites it is in none, and so passes any test of one.
fn home(loaded: &Offline) -> Option<&str> {
    let tenant = loaded.manifests.keys().filter_map(|id| id.namespace.as_deref()).min();
    let has_constraint =
        loaded.manifests.values().any(|manifest| manifest.group() == witgate_compat::CONSTRAINTS_GROUP);
    tenant.or((!has_constraint).then_some("default"))
}

fn check_findings(case: &Case, findings: &[Finding]) -> anyhow::Result<()> {
    let mut messages = Vec::new();
    for finding in findings.iter().filter(|finding| finding.waiver.is_none()) {
        messages.extend(finding.messages().map(String::from));
        // A crash must not satisfy `violations: yes`. Gatekeeper's suites do count the errors that Gatekeeper has.
        let is_usual = finding.policy.policy().origin == Origin::Gatekeeper
            && matches!(finding.error, Some(Failure::Reported(_) | Failure::Match(_)));
        if let Some(failure) = messages.last().filter(|_| finding.error.is_some() && !is_usual) {
            let is_expected = case.assertions.iter().any(|assertion| assertion.names(failure));
            ensure!(is_expected, "{}: {failure}", finding.policy.id());
        }
    }
    messages.sort();
    case.assertions.iter().try_for_each(|assertion| assertion.check(&messages))
}

async fn render(loaded: &Offline, scene: &Scene, subject: Manifest, log: &mut String) -> anyhow::Result<Vec<Value>> {
    let mut objects = Vec::new();
    let subject = scene.as_stored(&subject);
    for template in loaded.templates.iter().filter(|template| template.selects(&subject)) {
        let rendered = scene.evaluator.render(template, &subject, &*scene.world).await;
        log.push_str(&rendered.log);
        objects.extend(rendered.objects.map_err(|error| loaded.locate_failure(template, &subject, &error))?);
    }
    Ok(objects)
}

/// Objects are paired by identity, so their order does not matter.
fn compare(expected: &[Manifest], actual: &[Value]) -> anyhow::Result<()> {
    let mut differences = Vec::new();
    for wanted in expected.iter().map(|manifest| &*manifest.value) {
        let name = describe(wanted);
        match actual.iter().find(|object| describe(object) == name) {
            Some(object) => differences.extend(json_patch::diff(wanted, object).iter().map(|change| {
                let at =
                    |object: &Value| object.pointer(change.path().as_str()).map_or("nothing".into(), Value::to_string);
                format!("{name}: {} is {}, and should be {}", change.path(), at(object), at(wanted))
            })),
            None => differences.push(format!("{name} is missing")),
        }
    }
    let unexpected =
        actual.iter().map(describe).filter(|name| !expected.iter().any(|one| describe(&one.value) == *name));
    differences.extend(unexpected.map(|name| format!("{name} is not expected")));
    differences.truncate(DIFFERENCES);
    ensure!(differences.is_empty(), "\n{}", differences.join("\n"));
    Ok(())
}
