//! Random arguments for each builtin.

use serde_json::json;

use super::Random;

/// Each builtin with a letter for each argument. [`one`] says what the letters mean.
pub(crate) const SIGNATURES: &str = "
    plus:nn minus:nn minus:SS mul:nn div:nn rem:nn lt:nn equal:nn gte:vv abs:n round:n ceil:n floor:n sum:N product:N max:a
    min:a sort:a to_number:q format_int:nb numbers.range:ii numbers.range_step:iii bits.and:nn bits.or:nn bits.xor:nn
    bits.negate:n bits.lsh:ni bits.rsh:ni count:s count:v all:a any:a type_name:v cast_array:S cast_set:a cast_string:v
    and:SS or:SS set_diff:SS internal.member_2:vS internal.member_3:vvv internal.member_3:vvS array.concat:aa array.slice:aii array.reverse:a
    array.flatten:a object.get:ovv object.keys:o object.remove:ov object.filter:oS object.union:oo object.union_n:O
    object.subset:oo object.subset:aa object.subset:aS json.filter:oP json.remove:oP json.patch:oJ graph.reachable:Ga
    graph.reachable_paths:Ga sprintf:fA concat:sT contains:ss startswith:ss endswith:ss indexof:ss indexof_n:ss
    split:ss replace:wss replace:sEs substring:sii lower:s upper:s trim:ss trim_left:ss trim_right:ss trim_prefix:ss trim_suffix:ss
    trim_space:s strings.count:ss strings.reverse:s strings.any_prefix_match:TT strings.any_suffix_match:sT
    strings.replace_n:Rw regex.match:rs re_match:rs regex.is_valid:r regex.split:rs regex.find_n:rsi regex.replace:srt
    regex.find_all_string_submatch_n:rsi glob.match:gdW glob.quote_meta:g units.parse:q units.parse_bytes:q
    json.marshal:v json.marshal:s json.unmarshal:j json.is_valid:j yaml.unmarshal:y yaml.marshal:v base64.encode:s
    base64.decode:e base64.is_valid:e base64url.encode:s base64url.decode:e hex.encode:s hex.decode:h urlquery.encode:s
    urlquery.decode:u urlquery.decode_object:u urlquery.encode_object:R crypto.md5:s crypto.sha1:s crypto.sha256:s
    crypto.hmac.sha256:ss crypto.hmac.sha512:ss semver.is_valid:V semver.compare:VV net.cidr_is_valid:c net.cidr_contains:cc
    net.cidr_intersects:cc net.cidr_merge:C net.cidr_contains_matches:CC time.parse_duration_ns:D
    time.parse_rfc3339_ns:x time.parse_ns:lx time.format:z time.date:z time.clock:z time.weekday:z time.diff:zz
    time.add_date:ziii uri.parse:U uri.is_valid:U io.jwt.decode:B io.jwt.verify_hs256:BE
    regex.globs_match:II regex.match:LM regex.find_n:LMi regex.is_valid:L strings.render_template:FH";

/// A JSON array of arguments. Now and then one is of any type.
pub(crate) fn draw(random: &mut Random, kinds: &str) -> String {
    let arguments: Vec<_> =
        kinds.chars().map(|kind| if random.one_in(30) { one(random, 'v') } else { one(random, kind) }).collect();
    format!("[{}]", arguments.join(","))
}

/// A string of up to `most` pieces, in which `~` stands for a space.
fn joined(random: &mut Random, most: usize, pieces: &str) -> String {
    json!(random.several(most, |random| random.pick(pieces)).concat().replace('~', " ")).to_string()
}

/// A string with one piece from each list.
fn sequence(random: &mut Random, lists: &[&str]) -> String {
    json!(lists.iter().map(|list| random.pick(list)).collect::<String>().replace('~', " ")).to_string()
}

fn list(random: &mut Random, kind: char) -> String {
    format!("[{}]", random.several(3, |random| one(random, kind)).join(","))
}

fn one(random: &mut Random, kind: char) -> String {
    match kind {
        'v' => random.json(2).to_string(),
        'a' | 'S' => json!(random.several(4, |random| random.json(1))).to_string(),
        'o' => format!(r#"{{"{}":{},"c":{}}}"#, random.pick("a b"), random.json(2), random.json(2)),
        'i' => random.pick("-2 -1 0 0 1 1 2 3 5 13").to_owned(),
        'b' => random.pick("2 8 10 16 3").to_owned(),
        'n' if random.one_in(3) => {
            format!("{}{}", random.0.i64(..) >> random.below(64), random.pick(" .5 .001 e-4 e3"))
        }
        'n' => random
            .pick("0 1 -1 2 3 -7 10 1000 0.1 0.5 -0.5 1.5 2.5 -2.5 1.0 1e3 1e+06 1e-7 1e21 9223372036854775807")
            .to_owned(),
        's' => joined(random, 5, "a a b ab A . / - ~ 1 _ é ß İ 日 😀 \n \t \" \\ < \u{a0} \u{1}"),
        'E' => sequence(random, &["a b é .", "  a ~"]),
        'W' => sequence(random, &["a b c . /", "  a b . /", "  a b c ./a"]),
        'w' => joined(random, 5, "a a b c . /"),
        'q' => sequence(
            random,
            &["   - +", "0 1 5 12 100 1.5 0.001 .5 1e3 2E-2 1.2.3 007 ", "   m M Mi mi k Ki G gb GiB E Ei x ~"],
        ),
        'f' => {
            let flags = "     + - 0 ~ # 5 -5 05 .2 8.3 [1] [2] *";
            sequence(random, &["% a% ", flags, "v v v s s d d q f e g x X o b t T %", " ,%v ,%s ,%d ,%"])
        }
        'p' => match random.below(3) {
            0 => random.pick("0 7 -12 255 1.5 -0.25 1.0 1e+06 1e-7 123456.789").to_owned(),
            1 => one(random, 's'),
            _ => one(random, 'v'),
        },
        'r' => joined(
            random,
            5,
            r"a a b . * + ? *? | ( ) (a) (?:b|) (?i)a (?s). (?P<n>.) ^ $ \d \w \W \s \b \pL \p{Lu} \. \/ \- \z \Qa.\E \x41 \101 \e {2} {1,} {,2} { } [ ] [a-c] [^a] [\w-] [[:alpha:]] [a&&b] []] - é",
        ),
        'L' => sequence(
            random,
            &[
                "  (?i) ^ (?i)^",
                r"\pL \PL \pN \PN \p{Lu} \P{Lu} \p{^Ll} \p{Lt} \p{LC} \p{Letter} \p{greek} \p{Greek} \P{^Greek} \p{Han} \p{Latin} \p{Common} \pC \p{Cn} \p{Cs} \P{Cs} \pZ \p{Sc} \p{Mn} \p{Any} \p{ASCII} \p{Assigned} [\p{Lu}\d] [^\pL\pN] [^\p{Lu}] [\P{Ll}a] \p{Nope} \p \p{} k ſ σ ß ǆ İ [α-ω] [^k] \W [[:^upper:]]",
                "  + * {2} +$",
            ],
        ),
        'M' => joined(random, 3, "a K k \u{212a} s ſ Σ σ ς ß ẞ ǅ İ i µ é \u{301} 日 1 ٣ Ⅷ € ~ \u{a0} \u{378} 😀"),
        'I' => joined(random, 4, r"a a b . a* a+ b* .* .+ [ab] [a-c]+ [b-c]* [c] \. \[ * ] [a-] [c-a] [] é"),
        'F' => joined(
            random,
            3,
            r#"x ~ {{.a}} {{.a}} {{.b}} {{.c}} {{.}} {{with~.a}}{{.a}}{{end}} {{.c.a}} {{-~.a~-}} {{-~/*~c~*/}} {{if~.a}}y{{else}}n{{end}} {{with~.a}}{{.}}{{end}} {{range~.a}}<{{.}}>{{else}}none{{end}} {{range~$k,$v:=.}}{{$k}}={{$v}};{{end}} {{len~.a}} {{index~.a~0}} {{index~.~"a"}} {{eq~.a~"a"}} {{eq~.a~1}} {{lt~.a~.b}} {{not~.a}} {{or~.a~.b}} {{and~.a~.b}} {{print~.a~.b}} {{.a|printf~"%v|%v"~1}} {{html~.a}} {{urlquery~.a}} {{slice~.a~1}} {{$x:=.b}}{{$x}} {{define~"t"}}({{.}}){{end}}{{template~"t"~.a}} {{upper~.a}} {{if~.c}}{{upper~.a}}{{end}} {{$y}} {{ {{end}} {{1.50}} {{range~2}}{{.}}{{end}}"#,
        ),
        'H' => json!({"a": random.json(1), "b": random.json(1)}).to_string(),
        't' => joined(random, 3, "x $1 ${1} $0 $n ${n} $$ $ $9 ${"),
        // OPA's matcher errs on some patterns that mix `*` with `?` or a class, or that have three in a row.
        'g' if random.one_in(2) => joined(random, 4, "a a b . / ? [ab] [!a] [a-c] \\*"),
        'g' => match joined(random, 4, "a a b . / * * ** {a,b} {ab,c} \\*") {
            pattern if pattern.contains("***") => one(random, 'g'),
            pattern => pattern,
        },
        'd' => random.pick(r#"[] ["."] ["/"] [".","/"] null ["ab"]"#).to_owned(),
        'j' if random.one_in(2) => json!(one(random, 'v')).to_string(),
        'j' => joined(random, 4, r#"[ ] { } , : ~ 1 01 1.50 -0 1e5 "a" "\u00e9\n" "\ud83d\ude00" "\ud83d" "\x" tru"#),
        'y' => sequence(random, &["a:~ -~ a:\n-~ ", "1 1.5 yes no null text '1' [1,~b] 010 0x1f [", " \n"]),
        'e' => sequence(random, &["  YWJj Pz8_ Pz8/", "  \n", " YQ== YWI= YQ YR== w6k= = ! YQ==YQ=="]),
        'h' => joined(random, 3, "61 4A 4a c3a9 6z zz"),
        'u' => joined(random, 5, "a b = = & + %20 %C3%A9 %zz ;"),
        'U' => sequence(
            random,
            &[
                "  https:// HTTP:// a: // :",
                " u:p@ a.b a.b:80 [::1]:8 a:b:1 a~b é",
                "  / /a%2Fb /a~b /%zz *",
                "  ? ?a=1 #f #%41",
            ],
        ),
        // The last signature is that of `{}.{}` with the secret `a`.
        'B' => sequence(
            random,
            &[
                "e30 e30 eyJhbGciOiJIUzI1NiJ9 eyJlbmMiOjF9 eyJjdHkiOiJKV1QifQ W10 e30= !",
                ".e30 .e30 .eyJhIjoxLjUwfQ .ImUzMC5lMzAuIg .MQ ",
                ". .AQI .A .. .4Zxc1bY3WeG3uFu0eeQD5t6_Xx_MxXQAfQJzouapg08",
            ],
        ),
        'V' => sequence(
            random,
            &["    v", "0 1 10 01", ".0.0 .2.3 .10.0 .2", "   -alpha -alpha.1 -1 -rc.10 -rc.2 - +build"],
        ),
        'c' => sequence(
            random,
            &["10.0.0.0 10.0.1.0 10.1.2.3 0.0.0.0 192.168.1.1 fe80::1 2001:db8:: 1.2.3", " /0 /8 /16 /23 /24 /32 /64"],
        ),
        'D' => sequence(random, &["  -", "0 1 1.5 .25 90 ", "ns us ms s m h d w x ", "  30m 1.5s 5"]),
        'x' => sequence(
            random,
            &[
                "2024-02-29 2023-02-29 1999-12-31 2024-1-2",
                "T23:59:59 T01:02:03.25 T1:02:03 T24:00:00 ",
                "Z Z +05:30 -08:00 ",
            ],
        ),
        'l' => sequence(
            random,
            &["RFC3339 RFC3339Nano 2006-01-02 2006-1-2 2006-01-02T15:04:05 2006-01-02T15:04:05.00-07:00"],
        ),
        'z' => {
            let instant = random.0.i64(..) >> (2 + random.below(3));
            let zone = sequence(random, &["UTC Local  Europe/Berlin America/New_York Asia/Kolkata Nowhere"]);
            let layout = joined(
                random,
                4,
                "Jan January Mon Monday 2006 06 01 1 02 _2 002 15 03 04 05 PM MST Z07:00 -0700 .000 .99 ~ -",
            );
            [format!("{instant}"), format!("[{instant},{zone}]"), format!("[{instant},{zone},{layout}]")]
                [random.below(3)]
            .clone()
        }
        'k' => random.pick(r#""a" "/a" "a/b" "/c/a" "/c/0" "c/1" "/c/-" ["c","a"] ["a",0] "/b""#).to_owned(),
        'K' => {
            let operation = random.pick("add add remove replace move copy test");
            format!(
                r#"{{"op":"{operation}","path":{},"from":{},"value":{}}}"#,
                one(random, 'k'),
                one(random, 'k'),
                random.json(0)
            )
        }
        'G' => {
            let mut edges = || json!(random.several(2, |random| random.pick("a b c d")));
            json!({"a": edges(), "b": edges(), "c": edges()}).to_string()
        }
        'R' => format!("{{{}:{},\"b\":{}}}", joined(random, 2, "a ."), one(random, 's'), one(random, 's')),
        'A' => list(random, 'p'),
        'C' => list(random, 'c'),
        // OPA reads the wrong item of an array that an earlier operation has shifted.
        'J' => format!(r#"[{{"op":"add","path":"/b","value":{}}},{}]"#, random.json(1), one(random, 'K')),
        'N' => list(random, 'n'),
        'O' => list(random, 'o'),
        'P' => list(random, 'k'),
        'T' => list(random, 's'),
        _ => panic!("unknown kind {kind}"),
    }
}
