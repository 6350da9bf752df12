//! Generated expressions and policies on generated requests.
//!
//! Hundreds of expressions share a policy. The engine evaluates them first, and each request carries the values that
//! it found, or `error`. The policy denies the request if the API server finds anything else.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Instant,
};

use serde_json::{Value, json};
use witgate_fuzz::Random;
use witgate_sandbox::Diagnostic;

use crate::{
    engine::Engine,
    grammar::{Grammar, variables},
    requests::Request,
    server::{NOTE, SAMPLES, Server},
};

/// The size of one round.
const EXPRESSIONS: usize = 400;
const POLICIES: usize = 12;
const REQUESTS: usize = 20;

/// Of the refusals that docs/reference/cel.md lists, the grammar leads only to this one.
const LISTED_REFUSAL: &str = "has() of an optional path";
const ERROR: &str = "error";
/// For a value that is too long for a message, and for an expression that has already differed.
const SKIP: &str = "skip";

struct Run {
    server: Server,
    grammar: Grammar,
    random: Random,
    counts: BTreeMap<&'static str, usize>,
    differences: Vec<String>,
}

/// What the policies of one round share.
struct Round {
    engine: Engine,
    /// The name of the Sample that holds the parameters, and that Sample.
    name: String,
    params: Value,
}

/// Expressions that give a string, as both sides have loaded them.
struct Batch {
    expressions: Vec<String>,
    program: u32,
    has_differed: Vec<bool>,
}

/// A policy of its own, with its name.
struct Policy {
    name: String,
    spec: Value,
    program: u32,
}

#[tokio::test]
async fn generated_expressions_and_policies_agree_with_the_api_server() {
    let (server, seed) = (Server::start().await, witgate_fuzz::seed());
    let mut run = Run {
        server,
        grammar: Grammar::new(),
        random: Random::new(seed),
        counts: BTreeMap::new(),
        differences: Vec::new(),
    };
    let start = Instant::now();
    run.round().await;
    while witgate_fuzz::length().is_some_and(|length| start.elapsed() < length) {
        run.round().await;
    }
    let Run { counts, mut differences, .. } = run;
    _ = writeln!(io::stderr(), "fuzz CEL against the API server, seed {seed}: {counts:?}");
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} differences:\n{}",
        differences.len(),
        differences[..differences.len().min(60)].join("\n")
    );
    assert!(
        counts["expressions refused by the API server"] * 20 < counts["expressions"],
        "too few expressions compile"
    );
    assert!(counts["errors"] < counts["values"], "too many expressions fail");
    assert!(counts["policies that deny"] > 0 && counts["policies that admit"] > 0);
}

/// In ASCII, which a header can carry.
fn in_hexadecimal(expression: &str) -> String {
    format!("'x%x'.format([{expression}])")
}

/// The number in each `validations[NUMBER]` of a refusal.
fn refused_validations(refusal: &str) -> Vec<usize> {
    refusal.split("validations[").skip(1).filter_map(|rest| rest.split(']').next()?.parse().ok()).collect()
}

impl Run {
    fn count(&mut self, what: &'static str, count: usize) {
        *self.counts.entry(what).or_default() += count;
    }

    /// The engine refuses what the API server accepts.
    fn refused(&mut self, source: &str, refusal: &Diagnostic) {
        if refusal.message.contains(LISTED_REFUSAL) {
            self.count("refused by the engine as the manual lists", 1);
        } else {
            self.differences.push(format!("{source}\n  is refused: {}", refusal.message));
        }
    }

    async fn round(&mut self) {
        let name = self.server.cluster.unique("round");
        let data = self.grammar.data(&mut self.random);
        let params =
            json!({"apiVersion": "example.com/v1", "kind": "Sample", "metadata": {"name": name}, "data": data});
        let params = self.server.store(SAMPLES, &params).await.unwrap();
        let mut round = Round { engine: Engine::new(), name, params };
        let mut batch = self.batch(&mut round).await;
        let mut policies = Vec::new();
        for _ in 0..POLICIES {
            policies.extend(self.policy(&mut round).await);
        }
        self.server.await_in_force(&round.name).await;
        // Agreement is silent, so a wrong expectation must be heard.
        for (suffix, wrong) in [("values", "x00"), ("errors", ERROR)] {
            let (policy, note) = (format!("{}-{suffix}", round.name), [wrong; EXPRESSIONS].join(","));
            assert!(self.server.denial(&policy, &Request::probe(), &note).await.is_some(), "{policy} is not in force");
        }

        let namespace = self.server.admin().get("v1", "Namespace", "default").await.unwrap();
        for _ in 0..REQUESTS {
            let request = Request::generate(&self.server, &self.grammar, &mut self.random).await;
            let admission = self.server.admission_request(&request).await.unwrap();
            round.engine.set_request(&admission, &namespace);
            let subject = &admission[if admission["object"].is_null() { "oldObject" } else { "object" }];
            let data = subject["spec"].get("data").unwrap_or(&round.params["data"]).clone();
            self.compare_batch(&mut round, &mut batch, &request, &data).await;
            for policy in &policies {
                self.compare_policy(&mut round, policy, &request).await;
            }
            self.count("requests", 1);
        }
        self.server.delete_policies().await;
    }

    async fn batch(&mut self, round: &mut Round) -> Batch {
        let mut expressions: Vec<_> =
            (0..EXPRESSIONS).map(|_| self.grammar.expression(&mut self.random, "case")).collect();
        let mut all_variables = variables();
        let expected = json!({"name": "expected", "expression": format!("{NOTE}.split(',')")});
        all_variables.as_array_mut().unwrap().push(expected);
        let spec = |expressions: &[String], failure_policy: &str, check: fn(String, &str) -> String| {
            // The note starts with the policy's name.
            let validation = |(at, expression): (usize, &String)| json!({"expression": check(format!("variables.expected[{}]", at + 1), expression), "message": at.to_string()});
            let validations: Value = expressions.iter().enumerate().map(validation).collect();
            json!({"variables": all_variables, "failurePolicy": failure_policy, "validations": validations})
        };
        // Another value than the expected one fails as a missing key, and so shows in the denial.
        let gives_value = |expected, expression: &str| {
            format!("{expected} in ['{ERROR}', '{SKIP}'] || {{{expected}: true}}[{}]", in_hexadecimal(expression))
        };
        let fails = |expected, expression: &str| format!("{expected} != '{ERROR}' || size({expression}) < 0");
        let values = format!("{}-values", round.name);
        while let Err(refusal) =
            self.server.enforce(&values, &round.name, spec(&expressions, "Fail", gives_value)).await
        {
            let refused = refused_validations(&refusal.message);
            assert!(!refused.is_empty(), "{refusal}");
            expressions =
                (0..).zip(expressions).filter(|(at, _)| !refused.contains(at)).map(|(_, kept)| kept).collect();
        }
        let errors = format!("{}-errors", round.name);
        self.server.enforce(&errors, &round.name, spec(&expressions, "Ignore", fails)).await.unwrap();
        self.count("expressions", EXPRESSIONS);
        self.count("expressions refused by the API server", EXPRESSIONS - expressions.len());

        let validation = |expression: &String| json!({"expression": format!("size({expression}) < 0"), "messageExpression": in_hexadecimal(expression), "message": SKIP});
        let mut validations: Vec<_> = expressions.iter().map(validation).collect();
        let mut has_differed = vec![false; expressions.len()];
        loop {
            match round.engine.load(&json!({"variables": variables(), "validations": validations}), &round.params) {
                Ok(program) => return Batch { expressions, program, has_differed },
                Err(refusal) => {
                    let at = refused_validations(&refusal.file)[0];
                    self.refused(&expressions[at], &refusal);
                    (validations[at], has_differed[at]) = (json!({"expression": "false"}), true);
                }
            }
        }
    }

    async fn compare_batch(&mut self, round: &mut Round, batch: &mut Batch, request: &Request, data: &Value) {
        let of_engine = round.engine.violations(batch.program);
        assert_eq!(of_engine.len(), batch.expressions.len());
        let outcome = |(message, has_differed): (&'_ String, &bool)| match message.starts_with("expression '") {
            _ if *has_differed => SKIP.to_owned(),
            true => ERROR.to_owned(),
            false => message.clone(),
        };
        let mut expected: Vec<_> = of_engine.iter().zip(&batch.has_differed).map(outcome).collect();
        self.count("errors", expected.iter().filter(|outcome| *outcome == ERROR).count());
        self.count("values", expected.iter().filter(|outcome| outcome.starts_with('x')).count());
        for policy in ["values", "errors"].map(|suffix| format!("{}-{suffix}", round.name)) {
            while let Some(denial) = self.server.denial(&policy, request, &expected.join(",")).await {
                let failed =
                    denial.strip_prefix("expression 'variables.expected[").and_then(|rest| rest.split(']').next());
                let at = failed.map_or_else(|| denial.parse(), |number| number.parse().map(|number: usize| number - 1));
                let at = at.unwrap_or_else(|_| panic!("{denial}"));
                let (expression, of_server) =
                    (&batch.expressions[at], if failed.is_some() { shown(&denial) } else { "no error".into() });
                self.differences.push(format!(
                    "{}\n  on {} {}: the API server gives {of_server}, and the engine {}",
                    with_data(expression, data),
                    request.method,
                    request.path,
                    shown(&of_engine[at]),
                ));
                (expected[at], batch.has_differed[at]) = (SKIP.to_owned(), true);
            }
        }
    }

    /// None if the API server refuses it.
    async fn policy(&mut self, round: &mut Round) -> Option<Policy> {
        let (grammar, random) = (&self.grammar, &mut self.random);
        // In a match condition the API server has no variables and no Namespace, where witgate has both.
        let condition = |random: &mut Random| loop {
            let expression = grammar.expression(random, "bool").replace("variables.data", "params.data");
            if !expression.contains("variables.") && !expression.contains("namespaceObject") {
                break expression;
            }
        };
        let conditions = random.several(2, condition).into_iter().enumerate();
        let conditions: Value =
            conditions.map(|(at, expression)| json!({"name": format!("c{at}"), "expression": expression})).collect();
        let mut validation = || {
            let mut validation = json!({"expression": grammar.expression(random, "bool")});
            if random.one_in(2) {
                validation["message"] = json!(" a message ");
            }
            if !random.one_in(3) {
                validation["messageExpression"] = grammar.expression(random, "string").into();
            }
            validation
        };
        let validations = json!([validation(), validation()]);
        let spec = json!({
            "variables": variables(), "matchConditions": conditions, "validations": validations,
            "failurePolicy": random.pick("Fail Ignore"),
        });
        let name = self.server.cluster.unique("policy");
        let is_refused = self.server.enforce(&name, &round.name, spec.clone()).await.is_err();
        self.count("policies", 1);
        self.count("policies refused by the API server", is_refused.into());
        match round.engine.load(&spec, &round.params) {
            _ if is_refused => None,
            Ok(program) => Some(Policy { name, spec, program }),
            Err(refusal) => {
                self.refused(&spec.to_string(), &refusal);
                None
            }
        }
    }

    async fn compare_policy(&mut self, round: &mut Round, policy: &Policy, request: &Request) {
        let of_engine = round.engine.violations(policy.program).into_iter().next();
        let of_server = self.server.denial(&policy.name, request, "").await;
        self.count(if of_server.is_some() { "policies that deny" } else { "policies that admit" }, 1);
        // An error's cause is in other words here.
        let [engine_cut, server_cut] =
            [&of_engine, &of_server].map(|denial| denial.as_ref()?.split("' resulted in error: ").next());
        if engine_cut != server_cut {
            self.differences.push(format!(
                "{}\n  on {request:?}: the API server gives {of_server:?}, and the engine {of_engine:?}",
                policy.spec
            ));
        }
    }
}

/// The value or the cause of the error in a message of either side.
fn shown(message: &str) -> String {
    let outcome = message.rsplit("' resulted in error: ").next().unwrap_or(message);
    let decoded = outcome.trim_start_matches("no such key: ").strip_prefix('x').and_then(|digits| {
        (0..digits.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok())
            .collect::<Option<Vec<_>>>()
    });
    decoded.map_or_else(|| format!("the error {outcome:?}"), |bytes| format!("{:?}", String::from_utf8_lossy(&bytes)))
}

/// An expression with the values that it reads written into it.
fn with_data(expression: &str, data: &Value) -> String {
    let mut parts = expression.split("variables.data.");
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (path, rest) = part.split_once(']').unwrap();
        out.push_str(&format!("dyn({}){rest}", data.pointer(&format!("/{}", path.replace('[', "/"))).unwrap()));
    }
    out
}
