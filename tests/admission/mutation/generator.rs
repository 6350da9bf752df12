//! Generates Pods, Deployments and Widgets, and mutations of them.
//!
//! It leaves out the differences that docs/reference/cel.md lists.

use itertools::Itertools;
use serde_json::{Value, json};
use witgate_fuzz::Random;

pub(super) const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              mode: {type: string, default: auto}
              size: {type: integer}
              port: {x-kubernetes-int-or-string: true}
              args: {type: array, items: {type: string}}
              tags: {type: array, items: {type: string}, x-kubernetes-list-type: set}
              sealed: {type: object, additionalProperties: {type: string}, x-kubernetes-map-type: atomic}
              free: {type: object, x-kubernetes-preserve-unknown-fields: true}
              parts:
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [name, zone]
                items:
                  type: object
                  required: [name]
                  properties: {name: {type: string}, zone: {type: string, default: a}, count: {type: integer}}
";

pub(super) struct Generator {
    pub(super) random: Random,
    /// Keeps apart the items that JSON Patches add.
    added: usize,
}

impl Generator {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: Random::new(seed), added: 0 }
    }

    /// One of the choices, which ` | ` separates.
    fn one_of(&mut self, choices: &str) -> String {
        (*self.random.among(&choices.split(" | ").collect_vec())).to_owned()
    }

    /// Between one and three different words, in any order.
    fn some_of<'a>(&mut self, words: &'a str) -> Vec<&'a str> {
        (0..=self.random.below(3)).map(|_| self.random.pick(words)).unique().collect()
    }

    pub(super) fn object(&mut self, kind: &str, case: &str) -> Value {
        let metadata = json!({"name": "sample", "labels": {"case": case, "a": "b"}});
        if kind == "Widget" {
            let parts =
                Value::from_iter(self.some_of("a b c d").into_iter().map(|name| json!({"name": name, "count": 1})));
            let spec = json!({"size": 1, "tags": self.some_of("a b c d"), "parts": parts, "free": {"list": [1], "map": {"a": 1}}});
            return json!({"apiVersion": "example.com/v1", "kind": kind, "metadata": metadata, "spec": spec});
        }
        let names = self.some_of("a b c d");
        let containers = Value::from_iter(names.into_iter().map(|name| {
            let env =
                Value::from_iter(self.some_of("A B C D").into_iter().map(|name| json!({"name": name, "value": "1"})));
            json!({"name": name, "image": self.random.pick("app app:1"), "env": env, "ports": [{"containerPort": 80}]})
        }));
        let spec = json!({"containers": containers, "automountServiceAccountToken": false});
        if kind == "Pod" {
            return json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec});
        }
        let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec});
        let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec})
    }

    /// What `source.cel` and a MutatingAdmissionPolicy's spec have in common.
    pub(super) fn policy(&mut self, kind: &str) -> Value {
        let spec = if kind == "Deployment" { "spec.template.spec" } else { "spec" };
        // It shows the defaults that the mutations so far have led to.
        let seen = match kind {
            "Widget" => {
                "object.spec.mode + object.spec.?parts.orValue([]).map(p, string(p.name) + p.zone).join()".to_owned()
            }
            _ => format!(
                "object.{spec}.containers.map(c, string(c.name) + c.imagePullPolicy + c.resources.?requests.?cpu.orValue('') \
                 + c.?ports.orValue([]).map(p, string(p.protocol)).join()).join(',')"
            ),
        };
        let mutation = |at| {
            let noting =
                || format!("Object{{metadata: Object.metadata{{annotations: {{'seen-{at}': variables.seen}}}}}}");
            let expression = match self.random.below(6) {
                0 | 1 => {
                    let operations = (0..=self.random.below(2)).map(|_| self.operation(kind, spec)).join(", ");
                    return json!({"patchType": "JSONPatch", "jsonPatch": {"expression": format!("[{operations}]")}});
                }
                2 if at > 0 => noting(),
                _ => self.configuration(kind, spec),
            };
            json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}})
        };
        let mut mutations: Vec<_> = (0..3).map(mutation).collect();
        mutations.truncate(1 + self.random.below(4));
        let variables = json!([{"name": "seen", "expression": seen}]);
        json!({"mutations": mutations, "variables": variables, "failurePolicy": self.random.pick("Fail Ignore")})
    }

    /// A literal with some of the `usual` fields, and rarely with a mistake. `@` stands for its own name.
    fn literal(&mut self, name: &str, always: &str, usual: &[String], mistakes: &str) -> String {
        let mut fields = usual.iter().filter(|_| self.random.one_in(3)).cloned().collect_vec();
        fields.extend(Some(always.to_owned()).filter(|always| !always.is_empty()));
        if self.random.one_in(25) {
            fields.push(self.one_of(&format!("{mistakes} | unknown: 1")));
        }
        // The API server would not load a misspelt root, or a list of literals with different names.
        let misspelling = if self.random.one_in(80) && name.ends_with("spec") { "s" } else { "" };
        format!("{name}{misspelling}{{{}}}", fields.join(", ").replace('@', name))
    }

    fn configuration(&mut self, kind: &str, spec: &str) -> String {
        let mut name = format!("Object.{spec}");
        let mut literal = if kind == "Widget" { self.widget_spec() } else { self.pod_spec(&name) };
        while let Some((parent, field)) = name.clone().rsplit_once('.') {
            let beside = match parent {
                "Object" | "Object.spec.template" => "metadata: @.metadata{labels: {'a': 'c', 'x.io/y': ''}}",
                _ => "replicas: 0 | strategy: @.strategy{rollingUpdate: @.strategy.rollingUpdate{maxSurge: 2}}",
            };
            let usual = [self.one_of(beside)];
            literal = self.literal(parent, &format!("{field}: {literal}"), &usual, "unknown: 2");
            parent.clone_into(&mut name);
        }
        literal
    }

    fn pod_spec(&mut self, name: &str) -> String {
        let names = self.some_of("a b c d e");
        let containers = names.into_iter().map(|one| self.container(&format!("{name}.containers"), one)).join(", ");
        let usual = [
            self.one_of("hostNetwork: true | hostNetwork: false | hostname: 'a' | terminationGracePeriodSeconds: 5.0"),
            self.one_of("volumes: [@.volumes{name: 'a'}] | volumes: [] | imagePullSecrets: []"),
            "?schedulerName: object.metadata.?absent".to_owned(),
        ];
        let mistakes =
            "tolerations: [] | nodeSelector: {'a': 'b'} | hostname: null | activeDeadlineSeconds: 1.5 | hostname: 1";
        self.literal(name, &format!("containers: [{containers}]"), &usual, mistakes)
    }

    fn container(&mut self, name: &str, key: &str) -> String {
        let env =
            self.some_of("A B C D E").into_iter().map(|one| format!("@.env{{name: '{one}', value: '2'}}")).join(", ");
        let amounts = self.one_of("'0.5' | 0.25 | '1' | '1000m'");
        let usual = [
            format!("env: [{env}]"),
            self.one_of("ports: [@.ports{containerPort: 80, name: 'web'}] | ports: [@.ports{containerPort: 80, protocol: 'UDP'}, @.ports{containerPort: 81}]"),
            format!("resources: @.resources{{{}: {{'cpu': {amounts}}}}}", self.random.pick("limits requests")),
            self.one_of("securityContext: @.securityContext{runAsUser: 1000680000, privileged: false} | tty: false"),
            "readinessProbe: @.readinessProbe{httpGet: @.readinessProbe.httpGet{port: 80}}".to_owned(),
        ];
        let always = format!("name: '{key}', image: '{}'", self.random.pick("new new:2"));
        let mistakes = "args: ['a'] | workingDir: null | env: [@.env{name: 'A'}, @.env{name: 'A'}] | resources: @.resources{limits: {'cpu': 'x'}}";
        self.literal(name, &always, &usual, mistakes)
    }

    fn widget_spec(&mut self) -> String {
        let names = self.some_of("a b c d e");
        let part = |name| {
            let usual = [self.one_of("zone: 'a' | zone: 'b'"), "count: 2".to_owned()];
            self.literal("Object.spec.parts", &format!("name: '{name}'"), &usual, "count: 'many'")
        };
        let parts = names.into_iter().map(part).join(", ");
        let usual = [
            format!("tags: {:?}", self.some_of("a b c d e")),
            self.one_of("size: 2 | size: 3.0 | mode: 'manual' | port: 'http' | port: 80"),
            self.one_of(
                "free: @.free{list: [2, 3]} | free: @.free{map: {'b': 2}} | free: @.free{map: 3, list: {'a': 1}}",
            ),
        ];
        let mistakes = "args: ['a'] | sealed: {'a': 'b'} | tags: ['a', 'a'] | size: 1.5 | size: 2u | mode: null";
        self.literal("Object.spec", &format!("parts: [{parts}]"), &usual, mistakes)
    }

    fn operation(&mut self, kind: &str, spec: &str) -> String {
        self.added += 1;
        let of_metadata = "'add', path: '/metadata/labels/' + jsonpatch.escapeKey('x.io/z'), value: 'z' | \
            'replace', path: '/metadata/labels/new', value: 'n' | 'remove', path: '/metadata/labels/a' | \
            'test', path: '/metadata/labels/a', value: 'b' | 'test', path: '/metadata/labels/a', value: 'other' | \
            'add', path: '/metadata/annotations/a', value: 'b' | 'add', path: '/metadata/annotations', value: {'c': 'd'} | \
            'copy', from: '/metadata/name', path: '/metadata/labels/name' | \
            'move', from: '/metadata/labels/a', path: '/metadata/labels/b'";
        let of_spec = match kind {
            "Widget" => {
                "'add', path: '@/parts/#', value: {'name': 'part-%'} | 'remove', path: '@/parts/#' | \
                 'add', path: '@/tags/#', value: 'tag-%' | 'remove', path: '@/mode' | 'add', path: '@/args', value: ['a'] | \
                 'replace', path: '@/parts/#/count', value: 7.0 | 'add', path: '@/free/new', value: {'a': [1.5]} | \
                 'test', path: '@/size', value: 1 | 'move', from: '@/parts/0', path: '@/parts/#'"
            }
            _ => {
                "'add', path: '@/containers/#', value: Object.spec.containers{name: 'side-%', image: 'side'} | \
                 'add', path: '@/containers/#/env/#', value: {'name': 'V%', 'value': ''} | \
                 'remove', path: '@/containers/0/env/#' | 'remove', path: '@/containers/#/imagePullPolicy' | \
                 'replace', path: '@/containers/#/image', value: 'other:3' | \
                 'add', path: '@/containers/0/resources/limits', value: {'cpu': 2} | \
                 'add', path: '@/nodeSelector', value: {'a': 'b'} | 'move', from: '@/containers/0', path: '@/containers/#' | \
                 'add', path: '@/unknown', value: 1 | 'add', path: '@/hostname', value: 1 | 'bogus', path: '@'"
            }
        };
        let choices = if self.random.one_in(3) { of_metadata } else { of_spec };
        let operation = self.one_of(choices).replace('@', &format!("/{}", spec.replace('.', "/")));
        let operation =
            operation.replace('#', self.random.pick("0 0 0 -1 -1 1 - 5")).replace('%', &self.added.to_string());
        format!("JSONPatch{{op: {operation}}}")
    }
}
