"""All that a user's program can rely on, as lines of text. A release's lines must all stay."""

import inspect
import json
import re
import subprocess
import tempfile

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet

import ddpctl
from harness import BIN


def flags(*command):
    text = subprocess.check_output([BIN / command[0], *command[1:], "--help"], text=True)
    name = " ".join(command)
    yield f"command {name}"
    for position, argument in enumerate(re.findall(r"^  ([A-Z]+)\b", text, re.MULTILINE)):
        yield f"argument {name} {position} {argument}"
    for spellings in re.findall(r"^  (-\S+)", text, re.MULTILINE):
        yield from (f"flag {name} {flag}" for flag in spellings.split(","))
    for subcommand in re.findall(r"^  (\w+)", text.partition("Subcommands:")[2], re.MULTILINE):
        yield from flags(*command, subcommand)


def routes(source):
    for path, methods in json.loads((source / "docs/openapi.json").read_text())["paths"].items():
        for method, operation in methods.items():
            yield f"route {method} {path}"
            for parameter in operation.get("parameters", []):
                yield f"route {method} {path} {parameter['name']}"


def definitions(scope, messages, enums):
    """Names count too, since they are the keys of job files and of JSON."""
    for enum in enums:
        yield from (f"enum {scope}.{enum.name}.{v.name} = {v.number}" for v in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or Field.Type.Name(field.type)
            many = " repeated" * (field.label == Field.LABEL_REPEATED)
            yield f"field {name}.{field.name} = {field.number} {kind}{many}"
        yield from definitions(name, message.nested_type, message.enum_type)


def protos(source):
    with tempfile.NamedTemporaryFile() as compiled:
        files = sorted((source / "proto").rglob("*.proto"))
        command = ["protoc", f"-I{source}/proto", f"--descriptor_set_out={compiled.name}", *files]
        subprocess.run(command, check=True)
        descriptors = FileDescriptorSet.FromString(compiled.read())
    for file in descriptors.file:
        yield from definitions(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for call in service.method:
                takes = "stream " * call.client_streaming + call.input_type
                gives = "stream " * call.server_streaming + call.output_type
                yield f"rpc {file.package}.{service.name}.{call.name}({takes}) {gives}"


def signature(name, function):
    every = inspect.signature(function).parameters.values()
    parameters = [each for each in every if not each.name.startswith("_")]
    required = [each.name for each in parameters if each.default is each.empty]
    yield f"python {name} requires {' '.join(required)}"
    for position, each in enumerate(parameters):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"python {name} {place} {each.name}{default}"


def python():
    for name in ddpctl.__all__:
        public = getattr(ddpctl, name)
        members = {"": public}
        if inspect.isclass(public):
            members = {f".{key}": member for key, member in vars(public).items()}
        yield f"python {name}"
        for key, member in members.items():
            if inspect.isfunction(member) and not re.match(r"\._[^_]", key):
                yield from signature(name + key, member)
            elif not key.startswith("._"):
                yield f"python {name}{key}"


def describe(source):
    """`source` is the tree that the programs and the package were built from."""
    programs = ("ddpctl", "ddp-coordinator", "ddp-worker")
    lines = {line for program in programs for line in flags(program)}
    return lines | {*routes(source), *protos(source), *python()}


def missing(released, present):
    """The released lines that no present one makes good. An argument may have become optional."""

    def covers(new, old):
        if not old.startswith("python "):
            return False
        if " requires " not in old:
            return new.startswith(f"{old} = ")
        return new.split()[:3] == old.split()[:3] and set(new.split()) <= set(old.split())

    return sorted(old for old in released - present if not any(covers(new, old) for new in present))
