// The OpenAPI document, from the routes and the messages' descriptors.

#include <nlohmann/json.hpp>

#include "coordinator/http/routes.h"

namespace ddp::coordinator {
namespace {

using Json = nlohmann::json;
using Field = google::protobuf::FieldDescriptor;

class Document {
 public:
  Json Describe(const HttpRoute& route) {
    Json parameters = Json::array();
    for (int i = 0; route.request != nullptr && i < route.request->field_count(); ++i) {
      const Field& field = *route.request->field(i);
      const bool in_path = field.name() == "id";
      parameters.push_back({{"name", field.name()},
                            {"in", in_path ? "path" : "query"},
                            {"required", in_path},
                            {"schema", ValueOf(field)}});
    }
    const Json body = route.response != nullptr ? Refer(*route.response) : Json::object();
    const bool streams = route.type == "text/event-stream";
    Json responses;
    responses["200"]["description"] =
        streams ? "Server-sent events. The schema is of each one's data." : "OK";
    responses["200"]["content"][route.type]["schema"] = body;
    responses["default"] = {{"$ref", "#/components/responses/Error"}};
    Json operation = {
        {"summary", route.summary}, {"parameters", parameters}, {"responses", responses}};
    if (!route.needs_token) operation["security"] = Json::array();
    return operation;
  }

  const Json& schemas() const { return schemas_; }

 private:
  Json Refer(const google::protobuf::Descriptor& type) {
    if (!schemas_.contains(type.full_name())) {
      Json schema = {{"type", "object"}, {"additionalProperties", false}};
      schemas_[type.full_name()] = nullptr;
      for (int i = 0; i < type.field_count(); ++i) {
        const Field& field = *type.field(i);
        schema["properties"][field.name()] =
            field.is_map()
                ? Json{{"type", "object"},
                       {"additionalProperties", ValueOf(*field.message_type()->map_value())}}
            : field.is_repeated() ? Json{{"type", "array"}, {"items", ValueOf(field)}}
                                  : ValueOf(field);
        if (!field.has_presence()) schema["required"].push_back(field.name());
      }
      schemas_[type.full_name()] = schema;
    }
    return {{"$ref", "#/components/schemas/" + type.full_name()}};
  }

  Json ValueOf(const Field& field) {
    switch (field.cpp_type()) {
      case Field::CPPTYPE_MESSAGE:
        return Refer(*field.message_type());
      case Field::CPPTYPE_ENUM: {
        Json names;
        for (int i = 0; i < field.enum_type()->value_count(); ++i)
          names.push_back(field.enum_type()->value(i)->name());
        return {{"type", "string"}, {"enum", names}};
      }
      case Field::CPPTYPE_DOUBLE:
      case Field::CPPTYPE_FLOAT:
        return {{"type", Json::array({"number", "null"})}};  // Null for NaN and infinity.
      case Field::CPPTYPE_BOOL:
        return {{"type", "boolean"}};
      case Field::CPPTYPE_STRING:
        return {{"type", "string"}};
      default:
        return {{"type", "integer"}};
    }
  }

  Json schemas_ = Json::object();
};

}  // namespace

std::string OpenApiOf(const std::vector<HttpRoute>& routes) {
  Json all = Json::parse(R"({
    "openapi": "3.1.0",
    "info": {"title": "ddpctl status API", "version": "1",
             "description": "The messages of proto/ddp/v1, whose comments explain the fields. Later releases add fields."},
    "security": [{"token": []}],
    "components": {
      "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
      "responses": {"Error": {"description": "A refusal", "content": {"application/json": {"schema":
        {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}}}}}}})");
  Document document;
  for (const HttpRoute& route : routes) all["paths"][route.path]["get"] = document.Describe(route);
  all["components"]["schemas"] = document.schemas();
  return all.dump(1) + "\n";
}

}  // namespace ddp::coordinator
