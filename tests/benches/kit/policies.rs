//! Sets of Pod policies, each in the forms that witgate, OPA and the API server take.

use std::{env, fmt, fs, path::Path};

use anyhow::{Context, Result};
use regex::Regex;
use serde_json::{Value, json};
use witgate_tests::{documents, items, text};

use super::{Cost, Link, Pods, Server, Shape, Verdict, pods::Conventions};
use crate::support::{kinds, object, with};

const CEL: &str = "K8sNativeValidation";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Engine {
    Rego,
    /// Where a template has no CEL, its Rego runs.
    Cel,
    /// The component `pinned-images`, which does the work of [`Policies::on_images`].
    Rust,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rego => "Rego",
            Self::Cel => "CEL",
            Self::Rust => "Rust",
        })
    }
}

/// ConstraintTemplates, with Constraints that deny and match every Pod.
#[derive(Clone)]
pub(crate) struct Policies {
    pub(crate) name: &'static str,
    pub(crate) engines: &'static [Engine],
    templates: Vec<Value>,
    constraints: Vec<Value>,
    conventions: Conventions,
}

impl Policies {
    /// The 32 of `policies.yaml`.
    pub(crate) fn own() -> Self {
        let [common, rules] = <[Value; 2]>::try_from(documents(include_str!("policies.yaml"))).expect("two documents");
        let template = |rule: &Value| {
            let (kind, rules) = (text(rule, "/kind"), text(rule, "/rego"));
            let rego = json!({"rego": format!("package rule\nimport data.lib.pod\n{rules}"), "libs": [common["lib"]]});
            let validation = json!({"expression": rule["cel"], "message": format!("the Pod breaks the rule {kind}")});
            let cel = json!({"variables": common["variables"], "validations": [validation]});
            let code = json!([{"engine": "Rego", "source": rego}, {"engine": CEL, "source": cel}]);
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            json!({
                "apiVersion": "templates.gatekeeper.sh/v1",
                "kind": "ConstraintTemplate",
                "metadata": {"name": kind.to_lowercase()},
                "spec": {
                    "crd": {"spec": {"names": {"kind": kind}, "validation": schema}},
                    "targets": [{"target": witgate_gatekeeper::translate::TARGET, "code": code}],
                },
            })
        };
        let setting = |number: usize| {
            items(&rules).map(move |rule| {
                let kind = text(rule, "/kind");
                constraint(kind, &format!("{}-{number}", kind.to_lowercase()), &rule["parameters"][number])
            })
        };
        Self {
            name: "own",
            engines: &[Engine::Rego, Engine::Cel],
            templates: items(&rules).map(template).collect(),
            constraints: setting(0).chain(setting(1)).collect(),
            conventions: Conventions { registry: "registry.example.com", label: "team", dropped_capability: "NET_RAW" },
        }
    }

    /// One that wants images pinned, and from one registry.
    pub(crate) fn on_images() -> Self {
        Self { name: "images", engines: &[Engine::Rust], ..Self::own().cycled(1) }
    }

    /// [`Self::own`], and gatekeeper-library's if `WITGATE_CASES` holds it.
    pub(crate) fn all() -> Result<Vec<Self>> {
        let library = env::var_os("WITGATE_CASES").filter(|cases| !cases.is_empty());
        let library = library.map(|cases| Self::library(&Path::new(&cases).join("gatekeeper-library"))).transpose()?;
        Ok([Self::own()].into_iter().chain(library).collect())
    }

    /// The first sample for Pods of each template.
    fn library(root: &Path) -> Result<Self> {
        let read = |path: &Path| {
            let yaml = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            documents(&yaml).into_iter().next().context("an empty file")
        };
        let mut folders = Vec::new();
        for group in ["general", "pod-security-policy"] {
            let entries = fs::read_dir(root.join(group)).with_context(|| format!("cannot read {}", root.display()))?;
            folders.extend(entries.flatten().map(|entry| entry.path()));
        }
        // That template ends in a conflict, in OPA too, for a container with two different probes.
        folders.retain(|folder| folder.join("suite.yaml").exists() && !folder.ends_with("host-probes-lifecycle"));
        folders.sort();
        let (mut templates, mut constraints) = (Vec::new(), Vec::new());
        for folder in folders {
            for test in items(&read(&folder.join("suite.yaml"))?["tests"]) {
                let sample = read(&folder.join(text(test, "/constraint")))?;
                let mut matched = items(&sample["spec"]["match"]["kinds"]).flat_map(|entry| items(&entry["kinds"]));
                if matched.any(|kind| kind == "Pod") {
                    let name = folder.file_name().unwrap_or_default().to_string_lossy();
                    constraints.push(constraint(text(&sample, "/kind"), &name, &sample["spec"]["parameters"]));
                    templates.push(read(&folder.join(text(test, "/template")))?);
                    break;
                }
            }
        }
        let conventions = Conventions { registry: "openpolicyagent", label: "pizza", dropped_capability: "must_drop" };
        Ok(Self { name: "library", engines: &[Engine::Rego, Engine::Cel], templates, constraints, conventions })
    }

    /// The library's policies take OPA three times as long as the others, so there witgate must lead by more.
    pub(crate) fn is_library(&self) -> bool {
        self.name == "library"
    }

    pub(crate) fn count(&self) -> usize {
        self.constraints.len()
    }

    pub(crate) fn pods(&self, shape: Shape) -> Pods {
        Pods::new(self.conventions, shape)
    }

    /// `count` Constraints: these, and then these again under other names.
    pub(crate) fn cycled(&self, count: usize) -> Self {
        let renamed = |(number, constraint): (usize, &Value)| {
            with(
                constraint.clone(),
                json!({"metadata": {"name": format!("{}-{number}", text(constraint, "/metadata/name"))}}),
            )
        };
        let constraints: Vec<_> = self.constraints.iter().cycle().take(count).enumerate().map(renamed).collect();
        let is_used = |template: &&Value| constraints.iter().any(|constraint| constraint["kind"] == kind_of(template));
        Self { templates: self.templates.iter().filter(is_used).cloned().collect(), constraints, ..*self }
    }

    /// With a merge patch applied to the spec of each Constraint, by its number.
    pub(crate) fn with_specs(mut self, patch: impl Fn(usize) -> Value) -> Self {
        for (at, constraint) in self.constraints.iter_mut().enumerate() {
            json_patch::merge(&mut constraint["spec"], &patch(at));
        }
        self
    }

    /// Templates come first.
    pub(crate) fn documents(&self, engine: Engine) -> Vec<Value> {
        if engine == Engine::Rust {
            let policy = |constraint: &Value| {
                let spec = with(constraint["spec"].clone(), json!({"source": {"file": "pinned-images.wasm"}}));
                object("ClusterWasmPolicy", text(constraint, "/metadata/name"), spec)
            };
            return self.constraints.iter().map(policy).collect();
        }
        let mut templates = self.templates.clone();
        for template in templates.iter_mut().filter(|_| engine == Engine::Rego) {
            if let Some(Value::Array(code)) = template["spec"]["targets"][0].get_mut("code") {
                code.retain(|entry| entry["engine"] != CEL);
            }
        }
        [templates, self.constraints.clone()].concat()
    }

    /// The name, parameters and CEL source of each Constraint whose template has CEL.
    pub(crate) fn cel(&self) -> impl Iterator<Item = (&str, &Value, &Value)> {
        self.constraints.iter().filter_map(|constraint| {
            let template = self.templates.iter().find(|template| constraint["kind"] == kind_of(template))?;
            Some((text(constraint, "/metadata/name"), &constraint["spec"]["parameters"], source_of(template, CEL)?))
        })
    }

    /// As Gatekeeper arranges them: a package and private libraries for each template, and one query over all.
    pub(crate) fn for_opa(&self) -> Vec<String> {
        let package = Regex::new(r"(?m)^\s*package \S+").expect("a valid pattern");
        let (mut modules, mut query) = (Vec::new(), String::from("package bench\n"));
        for template in &self.templates {
            let (kind, source) = (kind_of(template), source_of(template, "Rego"));
            let source = source.unwrap_or(&template["spec"]["targets"][0]);
            let private = |module: &Value| {
                let module = text(module, "").replace("data.lib.", &format!("data.lib{kind}."));
                module.replace("package lib.", &format!("package lib{kind}."))
            };
            modules.push(package.replace(&private(&source["rego"]), format!("package {kind}")).into_owned());
            modules.extend(items(&source["libs"]).map(private));
        }
        for constraint in &self.constraints {
            let (kind, name) = (text(constraint, "/kind"), text(constraint, "/metadata/name"));
            let parameters = constraint["spec"].get("parameters").map_or("{}".to_owned(), Value::to_string);
            query += &format!(
                "answer[line] {{ data.{kind}.violation[found] with input as \
                 {{\"review\": input.request, \"parameters\": {parameters}}}; \
                 line := concat(\"\", [\"[{name}] \", found.msg]) }}\n"
            );
        }
        modules.push(query);
        modules
    }

    /// What OPA's server needs for one of `pods`, and what it says of each.
    pub(crate) async fn ask_opa(&self, pods: &[Value], link: Link) -> Result<(Cost, Vec<Verdict>)> {
        Server::opa(&self.for_opa(), link).await?.verdicts(pods).await
    }

    pub(crate) async fn ask_serve(&self, engine: Engine, pods: &[Value], link: Link) -> Result<(Cost, Vec<Verdict>)> {
        Server::witgate(&self.documents(engine), "/validate", link).await?.verdicts(pods).await
    }
}

fn constraint(kind: &str, name: &str, parameters: &Value) -> Value {
    // The merge leaves null parameters out.
    let spec = with(json!({"match": kinds("", "Pod")}), json!({"parameters": parameters}));
    json!({"apiVersion": "constraints.gatekeeper.sh/v1beta1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn kind_of(template: &Value) -> &str {
    text(template, "/spec/crd/spec/names/kind")
}

fn source_of<'a>(template: &'a Value, engine: &str) -> Option<&'a Value> {
    items(&template["spec"]["targets"][0]["code"]).find(|entry| entry["engine"] == engine).map(|entry| &entry["source"])
}
