//! Templates come and go in every way while replicas and the API server fail. No object that should stay is deleted or
//! replaced, and whatever should go is gone or listed by `witgate status`, whose command finishes the job.

mod model;

use std::{collections::BTreeMap, time::Instant};

use serde_json::{Value, json};
use witgate_fuzz::Random;
use witgate_tests::{NAMESPACE, Setup, TestCluster, User, text, wait};

use self::model::{COMMON, GROUP, Model, State, adopts, namespace_name};

const WITGATE: &str = "witgate.dev/v1alpha1";
const TEMPLATE: &str = "ClusterWasmTemplate";
const NAMESPACES: usize = 4;
const TEMPLATES: usize = 6;
/// A brief run has each once.
const FAILURES: [&str; 5] =
    ["leader killed", "API server restarted", "both killed", "leader stopped", "API server lost afterwards"];
const DELETIONS: [&str; 8] =
    ["plain", "foreground", "with its account", "held", "orphan", "held orphan", "paused", "policy"];

struct Run<'a> {
    cluster: &'a TestCluster,
    admin: &'a User,
    random: Random,
    model: Model,
    counts: BTreeMap<String, usize>,
}

#[tokio::test]
async fn nothing_that_should_stay_is_lost_and_every_leftover_is_listed() {
    let (cluster, seed) = (TestCluster::start(Setup::new().replicas(2)).await, witgate_fuzz::seed());
    let (staying, squatters) = Default::default();
    let model = Model { templates: Vec::new(), selected: vec![true; NAMESPACES], version: "v1", staying, squatters };
    let mut run =
        Run { cluster: &cluster, admin: cluster.admin(), random: Random::new(seed), model, counts: BTreeMap::new() };
    run.serve().await;
    run.admin.kubectl(["create", "namespace", COMMON]).await.success();
    let group = format!("--group=system:serviceaccounts:{NAMESPACE}");
    run.admin.kubectl(["create", "clusterrolebinding", "chaos", "--clusterrole=cluster-admin", &group]).await.success();
    for index in 0..NAMESPACES {
        run.create_namespace(index).await;
    }
    run.check().await;
    let start = Instant::now();
    for round in 0.. {
        if witgate_fuzz::length().map_or(round == FAILURES.len(), |length| start.elapsed() > length) {
            break;
        }
        let failure = FAILURES.get(round).copied().unwrap_or_else(|| *run.random.among(&FAILURES));
        run.round(failure).await;
        run.check().await;
    }
    println!("templates, seed {seed}: {:#?}", run.counts);
}

impl Run<'_> {
    fn count(&mut self, what: &str, count: usize) {
        *self.counts.entry(what.to_owned()).or_default() += count;
    }

    fn note(&mut self, what: &str, about: impl std::fmt::Display) {
        println!("{what}: {about}");
        self.count(what, 1);
    }

    async fn round(&mut self, failure: &str) {
        self.note(failure, "-----");
        let leader = wait("a lease holder", async || self.cluster.lease_holder().await).await;
        let down = match failure {
            "leader killed" | "leader stopped" => vec![leader],
            "both killed" => self.cluster.replicas().collect(),
            _ => Vec::new(),
        };
        match failure {
            "leader stopped" => drop(leader.stop().await),
            "API server restarted" => self.cluster.restart_api_server().await,
            _ => down.iter().for_each(|replica| replica.kill()),
        }
        let (index, mut templates) = (1 + self.random.below(NAMESPACES - 1), self.model.existing());
        let mut steps =
            vec!["delete", "delete", "delete", self.random.pick("select recreate"), self.random.pick("version none")];
        while !steps.is_empty() {
            match steps.swap_remove(self.random.below(steps.len())) {
                "delete" => {
                    let number = templates.swap_remove(self.random.below(templates.len()));
                    self.delete(number, down.len() < 2).await;
                }
                "select" => self.toggle(index).await,
                "recreate" => self.recreate(index).await,
                "version" => {
                    self.model.version = if self.model.version == "v1" { "v2" } else { "v1" };
                    self.note("version changed", self.model.version);
                    self.serve().await;
                }
                _ => {}
            }
        }
        if failure == "API server lost afterwards" {
            self.cluster.restart_api_server().await;
        }
        for replica in down {
            replica.start().await;
        }
    }

    /// While no replica answers, the ways that need the guard are refused.
    async fn delete(&mut self, number: usize, is_guarded: bool) {
        let (way, name) =
            (*self.random.among(&DELETIONS[..if is_guarded { DELETIONS.len() } else { 3 }]), format!("chaos-{number}"));
        self.note(&format!("deleted: {way}"), &name);
        let keeps = ["orphan", "held orphan", "paused", "policy"].contains(&way);
        if !keeps {
            self.model.release(|maker, _| maker == number);
        }
        self.model.templates[number] = if keeps { State::Orphaned } else { State::Deleted };
        let admin = self.admin;
        let patch = async |patch: Value| {
            wait("a patch", async || admin.patch(WITGATE, TEMPLATE, &name, patch.clone()).await).await
        };
        match way {
            "paused" => drop(patch(json!({"metadata": {"annotations": {"witgate.dev/paused": "true"}}})).await),
            "policy" => drop(patch(json!({"spec": {"deletionPolicy": "Orphan"}})).await),
            "held" | "held orphan" => drop(patch(json!({"metadata": {"finalizers": ["example.com/hold"]}})).await),
            "with its account" => {
                admin.within(NAMESPACE).delete("v1", "ServiceAccount", &name).await.expect("it exists")
            }
            _ => {}
        }
        let cascade =
            ["foreground", "orphan"].into_iter().find(|cascade| way.ends_with(cascade)).unwrap_or("background");
        let arguments = ["delete", TEMPLATE, &name, &format!("--cascade={cascade}"), "--wait=false"];
        wait("a deletion", async || admin.kubectl(arguments).await.code == Some(0)).await;
        if way.starts_with("held") {
            let finalizers = async || Some(admin.get(WITGATE, TEMPLATE, &name).await?["metadata"]["finalizers"].take());
            wait("the garbage collector", async || finalizers().await == Some(json!(["example.com/hold"]))).await;
            patch(json!({"metadata": {"finalizers": null}})).await;
        }
    }

    async fn toggle(&mut self, index: usize) {
        let name = namespace_name(index);
        self.model.selected[index] ^= true;
        self.note(if self.model.selected[index] { "selected" } else { "deselected" }, &name);
        self.model.release(|_, namespace| namespace == name);
        self.label(index).await;
    }

    async fn label(&self, index: usize) {
        let labels = json!({"metadata": {"labels": {"chaos": self.model.selected[index].then_some("selected")}}});
        self.admin.patch("v1", "Namespace", &namespace_name(index), labels).await.expect("it exists");
    }

    async fn recreate(&mut self, index: usize) {
        let name = namespace_name(index);
        self.note("namespace recreated", &name);
        self.model.staying.retain(|thing, _| thing.namespace != name);
        self.admin.delete("v1", "Namespace", &name).await.expect("it exists");
        wait("the namespace to go", async || self.admin.get("v1", "Namespace", &name).await.is_none()).await;
        self.create_namespace(index).await;
    }

    /// Its tenant takes one of the generated names before it is selected.
    async fn create_namespace(&mut self, index: usize) {
        self.admin.kubectl(["create", "namespace", &namespace_name(index)]).await.success();
        self.tenant_creates(index, "tenants").await;
        let existing = self.model.existing();
        for number in existing.iter().filter(|number| adopts(**number)) {
            self.tenant_creates(index, &format!("theirs-{number}")).await;
        }
        if !existing.is_empty() {
            let name = format!("made-{}", self.random.among(&existing));
            let uid = self.tenant_creates(index, &name).await;
            self.model.squatters.push(uid);
        }
        self.label(index).await;
    }

    async fn tenant_creates(&mut self, index: usize, name: &str) -> String {
        let (namespace, object) =
            (namespace_name(index), json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}));
        let uid = text(&self.admin.within(&namespace).create(object).await.expect("the name is free"), "/metadata/uid")
            .to_owned();
        self.model
            .staying
            .insert(model::Thing { namespace, kind: "ConfigMap".to_owned(), name: name.to_owned() }, uid.clone());
        uid
    }

    async fn serve(&self) {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        let version = |name| json!({"name": name, "served": name == self.model.version, "storage": name == "v1", "schema": schema});
        let names = json!({"kind": "Widget", "plural": "widgets"});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("widgets.{GROUP}")},
            "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": (["v1", "v2"].map(version))},
        });
        self.admin.apply(crd).await.expect("a valid CRD");
    }

    /// Brings the templates back to their number, waits until they have settled, and compares with the model.
    async fn check(&mut self) {
        let admin = self.admin;
        while self.model.existing().len() < TEMPLATES {
            let number = self.model.templates.len();
            self.model.templates.push(State::Exists);
            admin.kubectl(["create", "serviceaccount", &format!("chaos-{number}"), "-n", NAMESPACE]).await.success();
            for index in (0..NAMESPACES).filter(|_| adopts(number)) {
                self.tenant_creates(index, &format!("theirs-{number}")).await;
            }
        }
        let templates: Vec<_> = self.model.existing().into_iter().map(|number| self.model.template(number)).collect();
        for template in &templates {
            wait("the guard", async || admin.apply(template).await).await;
        }
        let selected = self.model.selected.iter().filter(|is_selected| **is_selected).count();
        for template in &templates {
            wait("a template to settle", async || {
                let stored = admin.refresh(template).await.unwrap_or_default();
                let (status, ready) = (&stored["status"], &stored["status"]["conditions"][0]);
                let is_current =
                    ready["observedGeneration"] == stored["metadata"]["generation"] && status["subjects"] == selected;
                if is_current && ["InPlace", "AlreadyExists"].contains(&text(ready, "/reason")) {
                    Ok(())
                } else {
                    Err(status.clone())
                }
            })
            .await;
        }
        let model = &self.model;
        let (things, listed) = wait("what should go to be gone or listed", async || {
            let mut listed = admin.leftovers().await;
            listed.retain(|item| !text(item, "/message").contains("has not cleaned up after it yet"));
            let things = model.things(admin).await.ok_or_else(Vec::new)?;
            let is_missed = |(thing, uid): &(&model::Thing, &String)| {
                model.must_go(thing, uid) && !listed.iter().any(|item| thing.is_listed_as(item))
            };
            let missed: Vec<_> = things.iter().filter(is_missed).map(|(thing, _)| thing.clone()).collect();
            if missed.is_empty() { Ok((things, listed)) } else { Err(missed) }
        })
        .await;
        for (thing, uid) in &model.staying {
            assert_eq!(things.get(thing), Some(uid), "{thing:?} should have stayed");
        }
        let (going, staying): (BTreeMap<_, _>, _) =
            things.into_iter().partition(|(thing, uid)| model.must_go(thing, uid));
        for item in listed.iter().filter(|item| going.keys().any(|thing| thing.is_listed_as(item))) {
            // The controller may still get there first.
            admin.shell(text(item, "/command")).await;
        }
        let left = wait("a list", async || model.things(admin).await).await;
        assert!(
            going.keys().all(|thing| !left.contains_key(thing)),
            "the commands of {listed:#?} left some of {going:#?}"
        );
        self.count("checks that an object stayed", self.model.staying.len());
        self.count("leftovers listed and finished", going.len());
        self.model.staying = staying;
    }
}
