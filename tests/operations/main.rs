//! Installing and operating witgate: the chart, the image, the webhook configurations, and replicas that come and go.

#![allow(clippy::unwrap_used, reason = "a test that cannot set itself up fails")]

mod aggregated;
mod availability;
mod chart;
mod connections;
mod exempt;
mod gate;
mod image;
mod lifecycle;
mod manual;
mod outages;
mod passwords;
mod pipelines;
mod platforms;
mod recipes;
mod recommended;
mod rules;
mod seeing;
mod silence;
mod support;
mod unreachable;
mod upgrade;
