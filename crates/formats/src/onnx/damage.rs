//! Signs that a model, once it is repaired, will still not train as the module from which it was exported.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::proto;
use super::record::{Detached, ExportSignature, ExporterRecord, REPEATING, operator_of};
use crate::{ImportOptions, Statistics};

const APPLIED_RULES: &str = "pkg.onnxscript.rewriter.rule_name";
const ADVICE: &str = "to prevent it, export with `torch.onnx.export(..., dynamo=True, optimize=False)`";

/// What someone should know before training the model with these options, a sentence each.
pub fn warnings(model: &proto::Model, options: &ImportOptions) -> Vec<String> {
    let Some(graph) = &model.graph else { return Vec::new() };
    let mut nodes = proto::nested(&graph.nodes);
    nodes.extend(model.functions.iter().flat_map(|function| proto::nested(&function.nodes)));
    let those = |test: &dyn Fn(&proto::Node) -> bool| -> Vec<_> {
        nodes.iter().filter(|node| test(node)).map(|node| format!("`{}`", node.label())).collect()
    };

    let mut warnings = Vec::new();
    let mut warn = |found: Vec<String>, what: &str, advice: &str| match &found[..] {
        [] => {}
        [one] => warnings.push(format!("{what} ({one}); {advice}")),
        [first, rest @ ..] => warnings.push(format!("{what} ({first} and {} more); {advice}", rest.len())),
    };
    if model.producer == "pytorch" {
        let signature = ExportSignature::of(graph);
        let lost = Detached::of(graph).lost.iter().map(|name| format!("`{name}`")).collect();
        warn(lost, "the exporter removed a `detach`, so gradients will pass where they should stop", ADVICE);
        warn(removed(graph, &signature), "the exporter removed parameters that had no effect yet", ADVICE);
        warn(untied(graph, &signature), "the exporter untied weights, which will now drift apart", ADVICE);
        let what =
            "the exporter stored what it computed from parameters, which will be trained in their place";
        warn(computed(graph, &signature), what, ADVICE);
        warn(merged(graph), "the exporter merged weights that were equal, which will now stay so", ADVICE);
        warn(those(&has_folded_norm), "the exporter folded batch norm into the layer before it", ADVICE);
    }
    if options.statistics == Statistics::AsStated {
        let is_fixed = |node: &proto::Node| node.op_type == "BatchNormalization" && !is_training(node);
        let what = "batch norm is in inference mode, so its statistics stay as they are";
        warn(those(&is_fixed), what, "--update-batch-norm trains it on the statistics of each batch");
    }
    let is_rounding = |node: &&&proto::Node| node.op_type.ends_with("QuantizeLinear");
    let rounded: FxHashSet<_> = nodes.iter().filter(is_rounding).filter_map(|x| x.outputs.first()).collect();
    let stops = |node: &proto::Node| {
        let passes = ["DequantizeLinear", "MatMulInteger", "ConvInteger"].contains(&&*node.op_type);
        !passes && node.inputs.iter().any(|input| rounded.contains(input))
    };
    let what = "no gradient passes through an operator on quantised values";
    warn(those(&stops), what, "the weights before it will not learn");
    warnings
}

pub fn is_training(node: &proto::Node) -> bool {
    node.int("training_mode").is_some_and(|mode| mode != 0) || node.outputs.len() > 1
}

pub fn has_folded_norm(node: &proto::Node) -> bool {
    proto::lookup(&node.metadata, APPLIED_RULES).is_some_and(|rules| rules.contains("FuseBatchNorm"))
        || node.op_type == "Conv"
            && node.inputs.iter().skip(1).filter(|name| name.starts_with("onnx::Conv_")).count() == 2
}

fn floats(graph: &proto::Graph) -> impl Iterator<Item = &proto::Tensor> {
    graph.initializers.iter().filter(|tensor| tensor.is_float() && !tensor.dims.is_empty())
}

/// What the exporter has computed from a parameter that it has stored as well.
fn untied(graph: &proto::Graph, signature: &ExportSignature<'_>) -> Vec<String> {
    let stored: FxHashSet<_> = floats(graph).map(|tensor| tensor.name.as_str()).collect();
    let pair = |copy: &proto::Tensor| {
        let source = signature.parameters_in(&copy.name).find(|source| stored.contains(source))?;
        Some(format!("`{}` from `{source}`", copy.name))
    };
    floats(graph).filter_map(pair).collect()
}

/// The results of the module's calls on parameters, where those do more than rearrange them.
fn computed(graph: &proto::Graph, signature: &ExportSignature<'_>) -> Vec<String> {
    const VIEWS: &str = "t numpy_t transpose permute view reshape flatten squeeze unsqueeze slice select getitem \
                         clone contiguous to _to_copy type_as";
    let records: Vec<_> = proto::nested(&graph.nodes).into_iter().filter_map(ExporterRecord::of).collect();
    let calls: FxHashSet<_> = records.iter().flat_map(ExporterRecord::tensors).collect();
    let pair = |name: &str| {
        let (source, operator) = (signature.parameters_in(name).next()?, operator_of(name));
        let has_buffer =
            signature.sources[name].iter().any(|source| signature.is_parameter.get(source) == Some(&false));
        let is_view =
            REPEATING.contains(&operator) || !has_buffer && VIEWS.split(' ').any(|view| view == operator);
        (calls.contains(name) && !is_view).then(|| format!("`{name}` from `{source}`"))
    };
    graph
        .initializers
        .iter()
        .filter(|tensor| tensor.is_float())
        .filter_map(|tensor| pair(&tensor.name))
        .collect()
}

/// Parameters of which the graph has no trace, if a product or a sum has gone too, as one by 1 or 0 does.
fn removed(graph: &proto::Graph, signature: &ExportSignature<'_>) -> Vec<String> {
    let records: Vec<_> = proto::nested(&graph.nodes).into_iter().filter_map(ExporterRecord::of).collect();
    let mut present: FxHashSet<_> = records.iter().map(|record| record.name).collect();
    present.extend(graph.initializers.iter().map(|tensor| tensor.name.as_str()));
    present.extend(signature.sources.values().flatten());
    let named: FxHashSet<_> = records.iter().flat_map(ExporterRecord::tensors).collect();
    let is_arithmetic = |name: &str| matches!(name.split('_').next(), Some("add" | "sub" | "mul" | "div"));
    if !named.iter().any(|name| is_arithmetic(name) && !present.contains(name)) {
        return Vec::new();
    }
    // The second name of a tied weight leaves no trace either, and belongs to a layer.
    let is_gone = |&(name, target): &(&&str, &&str)| {
        signature.is_parameter[target]
            && !named.contains(name)
            && !present.contains(target)
            && !target.ends_with(".weight")
    };
    let mut gone: Vec<_> =
        signature.targets.iter().filter(is_gone).map(|(_, target)| format!("`{target}`")).collect();
    gone.sort();
    gone
}

/// The initializers that stand for more than one of the module's parameters.
fn merged(graph: &proto::Graph) -> Vec<String> {
    let mut users: BTreeMap<_, Vec<_>> = floats(graph).map(|tensor| (&tensor.name, Vec::new())).collect();
    for node in &graph.nodes {
        node.inputs
            .iter()
            .for_each(|name| users.get_mut(name).into_iter().for_each(|users| users.push(node)));
    }
    let parameters_of = |node: &proto::Node| -> Vec<String> {
        let tensors =
            ExporterRecord::of(node).map(|record| record.tensors().collect::<Vec<_>>()).unwrap_or_default();
        tensors.into_iter().filter(|name| name.starts_with("p_")).map(String::from).collect()
    };
    let is_merged = |name: &str, users: &[&proto::Node]| {
        // The older exporter leaves the other names as copies, and the newer one in the calls that it records.
        let is_copied = users.iter().any(|node| node.op_type == "Identity" && node.metadata.is_empty());
        let named: Vec<_> =
            users.iter().map(|node| parameters_of(node)).filter(|names| !names.is_empty()).collect();
        let is_shared = |name: &String| named.iter().all(|names| names.contains(name));
        is_copied
            || !name.starts_with("val_") && named.first().is_some_and(|names| !names.iter().any(is_shared))
    };
    users.iter().filter(|(name, users)| is_merged(name, users)).map(|(name, _)| format!("`{name}`")).collect()
}
